// The address of each page. Pages with charts hand their time range on to one another.
import { queryString, route } from "./router.js";

const part = encodeURIComponent;

/** @param {import("./router.js").Query} [span] */
function range(span) {
  const { query } = route.get();
  return queryString(span ?? { range: query.get("range"), from: query.get("from"), to: query.get("to") });
}

export const links = {
  /** @param {string} name */
  node: (name) => `nodes/${part(name)}${range()}`,
  /** @type {(node: string, gpu: string | number, span?: import("./router.js").Query) => string} */
  gpu: (node, gpu, span) => `nodes/${part(node)}/gpus/${part(gpu)}${range(span)}`,
  /** @param {{id: string}} job Its slashes stay, since many proxies refuse or decode %2F. */
  job: (job) => `jobs/${job.id.split("/").map(part).join("/")}${range()}`,
  /** @param {string} name */
  user: (name) => `users/${part(name)}${range()}`,
  /** @param {string} uuid */
  card: (uuid) => `cards/${part(uuid)}`,
  /** @param {string} id */
  alert: (id) => `alerts/${part(id)}`,
  /** @param {string} id */
  silence: (id) => `silences${queryString({ id })}`,
  /** @param {string} id */
  postmortem: (id) => `alerts/postmortems/${part(id)}`,
};
