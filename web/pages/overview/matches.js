// The users, nodes and jobs that a search finds, the best match first.
import { apiUrl } from "../../lib/api.js";
import { jobKind, jobName } from "../../lib/findings.js";
import { counted, dateTime, nodeList, number } from "../../lib/format.js";
import { links } from "../../lib/links.js";
import { usePoll } from "../../lib/poll.js";
import { go, route, setQuery } from "../../lib/router.js";
import { html, shared, useEffect, useRef } from "../../lib/ui.js";
import { Section } from "../../components/layout.js";
import { loaded } from "../../components/states.js";

/** @typedef {import("api").SearchResult} Result */

const FIRST_SHOWN = 8; // few enough that the matching problems and nodes begin on the same screen
const POLL_SECONDS = 30; // each search reads every job in history
const MORE_SHOWN = 100;
const MAX_SHOWN = 1000; // the API's limit

/** A key that was pressed in the search box. It takes effect once the results for that text have come. */
export const pendingKey = shared(/** @type {{key: string, text: string} | null} */ (null));

/** @param {Result} result */
const linkOf = ({ kind, name }) => (kind === "job" ? links.job({ id: name }) : links[kind](name));

/** @param {Result[]} results Enter opens a result only if no other is as likely to be meant. */
function obviousResult([first, second]) {
  /** @param {Result} result */
  const isNamed = (result) => result.match === "exact" && !result.related;
  return !second || (isNamed(first) && !isNamed(second)) ? first : null;
}

/** @param {Result} result */
function stateOf({ state, last_seen: lastSeen }) {
  if (state === "ended") return `Ended ${dateTime(lastSeen ?? 0)}`;
  if (state === "unknown" || state === "down") return html`<span class="text-warning">Not reporting</span>`;
  return state === "running" && "Running";
}

/** @param {{result: Result}} props */
function Row({ result }) {
  const { kind, name, job, user, nodes = [] } = result;
  return html`<li><a href=${linkOf(result)}>
    <strong>${job ? jobName(job) : name}</strong>
    <span class="note">${job ? `${jobKind(job)} ${job.id}` : kind === "user" ? "User" : "Node"}</span>
    <span>${user}</span>
    <span>${nodeList(nodes)}</span>
    <span class="note">${stateOf(result)}</span>
  </a></li>`;
}

/** @param {KeyboardEvent} event The search box comes before the first result. */
function onNavigationKey(event) {
  const stops = [
    document.getElementById("search"),
    .../** @type {Element} */ (event.currentTarget).querySelectorAll("a"),
  ];
  const at = stops.findIndex((stop) => stop === document.activeElement);
  const to = { ArrowUp: at - 1, ArrowDown: at + 1, Home: 1, End: stops.length - 1, Escape: 0 }[event.key];
  if (to == null || event.altKey) return;
  event.preventDefault();
  stops[to]?.focus();
}

/** @param {{search: string}} props */
export function Matches({ search }) {
  const words = search.trim();
  const limit = Math.min(MAX_SHOWN, Math.max(FIRST_SHOWN, Math.floor(Number(route.use().query.get("results")) || 0)));
  const url = words && apiUrl("search", { q: words, limit });
  /** @type {import("../../lib/poll.js").Polled<import("api").SearchResults>} */
  const polled = usePoll(url, POLL_SECONDS);
  const list = useRef(/** @type {HTMLElement | null} */ (null));
  const pressed = pendingKey.use();
  useEffect(() => {
    if (pressed?.text !== search || polled.url !== url || !polled.data) return;
    pendingKey.set(null);
    const result = pressed.key === "Enter" && obviousResult(polled.data.results);
    // The focus leaves the box in either case, which closes a phone's keyboard.
    list.current?.querySelector("a")?.focus();
    if (result) go(linkOf(result));
  }, [pressed, polled, search]);
  if (!words) return null;

  return loaded(polled, ({ results, total, complete }) => {
    const count = complete ? counted(total, "result") : `At least ${counted(total, "result")}`;
    const more = Math.min(MAX_SHOWN, total, limit + MORE_SHOWN) - results.length;
    const hint = total ? "Best match first" : "No user, node or job has every word";
    return html`<${Section} title=${count} note=${complete ? hint : "More words find older jobs"}>
      <span class="spoken" role="status">${count}</span>
      ${
        total > 0 &&
        html`<ol ref=${list} class="panel results" aria-label="Search results" onKeyDown=${onNavigationKey}>
          ${results.map((result) => html`<${Row} key=${[result.kind, result.name, result.user].join()} result=${result} />`)}
        </ol>`
      }
      ${
        more > 0 &&
        html`<div class="actions">
          <button class="button" onClick=${() => showMore(results.length, more)}>Show ${number(more)} more</button>
        </div>`
      }
    <//>`;
  });

  /** @type {(shown: number, more: number) => void} The button may go, so the focus moves to where the list grows. */
  function showMore(shown, more) {
    list.current?.querySelectorAll("a")[shown - 1]?.focus();
    setQuery({ results: shown + more });
  }
}
