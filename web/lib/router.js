// The URL is the page's state. Every address is relative to <base>, so that a sub-path behind a proxy works.
import { leaveEntry, restoreScroll, startScroll } from "./scroll.js";
import { shared } from "./ui.js";

/** @typedef {Record<string, string | number | boolean | null | undefined>} Query */

const base = new URL(document.baseURI);

/** @param {string} part */
function decode(part) {
  try {
    return decodeURIComponent(part);
  } catch {
    return part;
  }
}

function read() {
  const parts = location.pathname.slice(base.pathname.length).split("/").filter(Boolean).map(decode);
  return { parts, query: new URLSearchParams(location.search) };
}

export const route = shared(read());

/** @param {string[]} parts */
export const isOverview = (parts) =>
  !parts.length || (parts.length === 1 && ["nodes", "jobs", "users"].includes(parts[0]));

/** @param {Query} query */
export function queryString(query) {
  const given = Object.entries(query).filter(([, value]) => value != null && value !== "");
  return given.length ? `?${new URLSearchParams(given.map(([name, value]) => [name, String(value)]))}` : "";
}

/** @param {string} address */
export function go(address) {
  const url = new URL(address, base);
  const samePage = url.pathname === location.pathname;
  if (url.href !== location.href) history.pushState(Math.random(), "", url);
  leaveEntry();
  route.set(read());
  if (!samePage) scrollTo(0, 0);
}

/**
 * This page's address, with some of its query changed.
 * @param {Query} changes
 */
export function here(changes) {
  return location.pathname + queryString({ ...Object.fromEntries(route.get().query), ...changes });
}

/**
 * Changes the query without adding to the browser's history, as typing in a filter should.
 * @param {Query} changes
 */
export function setQuery(changes) {
  history.replaceState(history.state, "", here(changes));
  route.set(read());
}

export function startRouter() {
  startScroll();
  addEventListener("popstate", () => {
    leaveEntry();
    route.set(read());
    restoreScroll();
  });
  addEventListener("click", (event) => {
    const anchor = event.target instanceof Element && event.target.closest("a");
    if (!anchor || event.defaultPrevented || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
    if (!anchor.href.startsWith(base.href) || anchor.href.startsWith(`${base.href}api/`)) return;
    event.preventDefault();
    go(anchor.href);
  });
}
