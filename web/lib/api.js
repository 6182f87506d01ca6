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

/** @param {string} text @returns {any} null if it is not JSON, such as a proxy's page */
function parsed(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}

/** @param {string} text Some refusals are worded for a command's output, with no full stop. */
const asSentence = (text) => (/[.?!]$/.test(text) ? text : `${text}.`);

/** @param {number} status */
function foreignAnswer(status) {
  if (status === 413) return "A proxy in front of gpuwatch refused this as too large.";
  const code = status === 200 ? "" : `, with status ${status}`;
  return `Something other than gpuwatch answered${code}. If a proxy's login has expired, reload the page.`;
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
  const answer = parsed(text);
  const refusal = typeof answer?.error === "string" ? answer.error : null;
  // A proxy answers in place of a server that is down, and not as gpuwatch does.
  if (!refusal && GATEWAY_ERRORS.includes(response.status)) throw unreachable();
  if (!reachable.get()) {
    reachable.set(true);
    refreshAll();
  }
  if (response.ok && (answer || !text)) return answer;
  throw new ApiError(refusal ? asSentence(refusal) : foreignAnswer(response.status), response.status);
}
