// Keeps an answer of the API up to date for as long as somebody is looking at it.
import { generation, request } from "./api.js";
import { shared, useLayoutEffect, useState } from "./ui.js";

/** @typedef {import("./api.js").ApiError} ApiError */
/**
 * @template T
 * @typedef {{data?: T, error?: ApiError, url?: string}} Polled `url` is where `data` came from
 */

const RETRY_SECONDS = 3;

/** The least time between two requests for the same thing. The server raises it in a storm of alerts. */
export const minPollSeconds = shared(0);

/** True while text on the page is selected. Updates wait, since changing the text would drop the selection. */
export const updatesPaused = shared(false);
document.addEventListener("selectionchange", () => {
  const selection = getSelection();
  updatesPaused.set(Boolean(selection && !selection.isCollapsed && selection.toString().trim()));
});

/**
 * Calls `task` now and repeatedly. `task` returns the seconds until its next call. A hidden tab makes no calls.
 * @param {() => Promise<number>} task
 * @returns {() => void} stops it
 */
export function repeat(task) {
  let timer = 0;
  let running = false;
  let stopped = false;
  async function run() {
    clearTimeout(timer);
    running = true;
    const seconds = await task();
    running = false;
    if (!stopped && seconds < Infinity) timer = setTimeout(wake, Math.max(seconds, minPollSeconds.get()) * 1000);
  }
  function wake() {
    if (!document.hidden && !running) run();
  }
  document.addEventListener("visibilitychange", wake);
  run();
  return () => {
    stopped = true;
    clearTimeout(timer);
    document.removeEventListener("visibilitychange", wake);
  };
}

/**
 * The latest answer stays while another is fetched, and when the server stops answering.
 * @param {string | null} url null asks for nothing
 * @param {number | (() => number)} [pause] the seconds between requests
 * @returns {Polled<any>}
 */
export function usePoll(url, pause = 3) {
  const seconds = () => (typeof pause === "number" ? pause : pause());
  const [state, setState] = useState(/** @type {Polled<any>} */ ({}));
  const current = generation.use();

  // A plain effect would wait for the next frame before it asked.
  useLayoutEffect(() => {
    if (!url) return setState({});
    let wanted = true;
    let first = true;
    const stop = repeat(async () => {
      if (updatesPaused.get() && !first) return 1;
      try {
        const data = await request(url);
        if (wanted && (first || !updatesPaused.get())) setState({ data, url });
        first = false;
        return seconds();
      } catch (caught) {
        const error = /** @type {ApiError} */ (caught);
        if (wanted) setState((before) => (before.url === url ? { ...before, error } : { error }));
        return error.status ? Math.min(60, Math.max(seconds(), RETRY_SECONDS)) : RETRY_SECONDS;
      }
    });
    return () => {
      wanted = false;
      stop();
    };
  }, [url, current]);

  return state;
}
