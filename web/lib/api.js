// Requests to the server, and what they show about the connection.
import { queryString } from "./router.js";
import { shared } from "./ui.js";

const TIMEOUT_MS = 20_000;
const GATEWAY_ERRORS = [502, 503, 504];

export const reachable = shared(true);
/** Goes up when what is on screen is known to be out of date, so that every poll runs at once. */
export const generation = shared(0);
export const refreshAll = () => generation.set(generation.get() + 1);

export class ApiError extends Error {
  /** @param {string} message @param {number} status 0 when the server did not answer */
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** @type {(path: string, query?: import("./router.js").Query) => string} */
export const apiUrl = (path, query = {}) => `api/v1/${path}${queryString(query)}`;

function unreachable() {
  reachable.set(false);
  return new ApiError("The server does not answer.", 0);
}

/**
 * @param {string} url
 * @param {{method?: string, json?: object}} [options]
 * @returns {Promise<any>}
 */
export async function request(url, { method = "GET", json } = {}) {
  const headers = { "X-Requested-With": "gpuwatch", ...(json && { "Content-Type": "application/json" }) };
  const body = json && JSON.stringify(json);
  let response, text;
  try {
    response = await fetch(url, { method, headers, body, signal: AbortSignal.timeout(TIMEOUT_MS) });
    text = await response.text();
  } catch {
    throw unreachable();
  }
  const isJson = response.headers.get("Content-Type")?.includes("json");
  // A proxy answers in place of a server that is down, and not in JSON.
  if (!isJson && GATEWAY_ERRORS.includes(response.status)) throw unreachable();
  if (!reachable.get()) {
    reachable.set(true);
    refreshAll();
  }
  const answer = isJson && text ? JSON.parse(text) : null;
  if (response.ok && (answer || !text)) return answer;
  const fallback = response.ok
    ? "Something other than gpuwatch answered. If a proxy's login has expired, reload the page."
    : `The server answered with status ${response.status}.`;
  throw new ApiError(answer?.error ?? fallback, response.status);
}
