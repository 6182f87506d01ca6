// The bar on every page, and the banners that say when the page is not showing the live present.
import { reachable } from "../lib/api.js";
import { clockSeconds, dateTime } from "../lib/format.js";
import { updatesPaused } from "../lib/poll.js";
import { theme, toggleTheme } from "../lib/preferences.js";
import { go, isOverview, queryString, route, setQuery } from "../lib/router.js";
import { session } from "../lib/session.js";
import { html, useEffect } from "../lib/ui.js";
import { FilterBox } from "../components/filter-box.js";
import { Icon } from "../components/icons.js";
import { pendingKey } from "../pages/overview/matches.js";
import { Identity } from "./identity.js";

/** @type {[name: string, href: string, sections: string[]][]} */
const TABS = [
  ["Overview", "./", ["", "nodes", "jobs", "users"]],
  ["Alerts", "alerts", ["alerts", "silences"]],
  ["Health", "health", ["health", "cards"]],
  ["Usage", "usage", ["usage"]],
  ["Explain", "explain", ["explain"]],
];

function Search() {
  const { parts, query } = route.use();
  useEffect(() => {
    /** @param {KeyboardEvent} event */
    function focusOnSlash(event) {
      if (event.key !== "/" || (event.target instanceof Element && event.target.closest("input, textarea, select")))
        return;
      event.preventDefault();
      document.getElementById("search")?.focus();
    }
    addEventListener("keydown", focusOnSlash);
    return () => removeEventListener("keydown", focusOnSlash);
  }, []);
  /** @param {string} q */
  function search(q) {
    pendingKey.set(null);
    if (isOverview(route.get().parts)) setQuery({ q, results: null });
    else go(`./${queryString({ q })}`);
  }
  /** @type {(key: string, text: string) => void} */
  const submit = (key, text) => pendingKey.set({ key, text });
  return html`<div class="search" role="search">
    <${Icon} name="search" />
    <${FilterBox} id="search" label="Search users, jobs and nodes" value=${(isOverview(parts) && query.get("q")) || ""}
      onChange=${search} onSubmit=${submit} />
  </div>`;
}

function LiveStatus() {
  const [current, online, paused] = [session.use(), reachable.use(), updatesPaused.use()];
  if (!online) return html`<span class="live-status offline">Offline</span>`;
  if (paused) return html`<span class="live-status" title="Updates wait while text is selected">Paused</span>`;
  if (current?.not_ready || (current?.can_read && !current.has_readings && current.mode !== "replay"))
    return html`<span class="live-status">No data</span>`;
  return current?.mode === "replay"
    ? html`<span class="live-status">Replay</span>`
    : html`<span class="live-status live">Live</span>`;
}

function Banners() {
  const [current, online] = [session.use(), reachable.use()];
  if (!current) return null;
  return html`
    ${
      current.mode === "demo" &&
      html`<p class="banner"><strong>Demo.</strong> This cluster is simulated. The detectors are real.</p>`
    }
    ${
      current.mode === "replay" &&
      html`<p class="banner"><strong>Replay.</strong> This is a recording, as it stood on ${dateTime(current.now)}.</p>`
    }
    <div role="alert">
      ${
        !online &&
        html`<p class="banner offline">
        <strong>The server does not answer.</strong> This page shows how things stood at ${clockSeconds(current.now)}, and will
        carry on by itself.
      </p>`
      }
    </div>
  `;
}

export function Top() {
  const section = route.use().parts[0] ?? "";
  const other = theme.use() === "dark" ? "light" : "dark";
  const canRead = session.use()?.can_read;
  return html`<header class="top">
    <button class="button skip" onClick=${() => document.querySelector("main")?.focus()}>Skip to the content</button>
    <div class="bar">
      <a class="brand" href="./"><img src="static/icon.svg" alt="" />gpuwatch</a>
      ${
        canRead &&
        html`<nav class="tabs" aria-label="Pages">
          ${TABS.map(([name, href, sections]) => html`<a href=${href} aria-current=${sections.includes(section) ? "page" : null}>${name}</a>`)}
        </nav>
        <${Search} /><${LiveStatus} /><${Identity} />`
      }
      <button class="icon-button" aria-label="Switch to the ${other} theme" title="Switch to the ${other} theme" onClick=${toggleTheme}>
        <${Icon} name=${other === "dark" ? "moon" : "sun"} />
      </button>
    </div>
    <${Banners} />
  </header>`;
}
