// The Usage page's period: `since=7d` follows the clock, and `since=2026-03-01&until=2026-04-01` stands still.
import { go, here } from "../../lib/router.js";
import { now } from "../../lib/session.js";
import { html } from "../../lib/ui.js";
import { Choice } from "../../components/layout.js";

const PRESETS = [
  ["24h", "24h"],
  ["7d", "7d"],
  ["30d", "30d"],
  ["365d", "1y"],
];
const MONTHS_OFFERED = 13;
const DATE = /^\d{4}-\d\d(-\d\d)?$/;

/** @param {Date} day @returns {string} Such as 2026-03-01, in the reader's time zone. */
const dateText = (day) =>
  [day.getFullYear(), day.getMonth() + 1, day.getDate()].map((part) => String(part).padStart(2, "0")).join("-");

/** @param {string} text a date or a month */
const midnight = (text) => new Date(`${text}${text.length < 10 ? "-01" : ""}T00:00`);

/** @param {string | null} text The server would read a date in its own time zone, and not in the reader's. */
export const forServer = (text) => (text && DATE.test(text) && midnight(text).getTime() / 1000) || text;

/** @param {{since: string, until: string | null, report?: import("api").UsageReport}} props */
export function PeriodPicker({ since, until, report }) {
  const today = new Date(now() * 1000);
  const months = Array.from({ length: MONTHS_OFFERED }, (_, ago) => {
    const [first, next] = [0, 1].map((step) => new Date(today.getFullYear(), today.getMonth() - ago + step));
    const label = first.toLocaleDateString("en", { month: "long", year: "numeric" });
    return { label, since: dateText(first), until: dateText(next) };
  });
  const month = months.findIndex((one) => one.since === since && one.until === until);
  /** @param {{since: string, until: string | null}} period */
  const choose = (period) => go(here({ since: period.since, until: period.until, cursor: null }));
  /** @param {Event} event */
  const valueOf = (event) => /** @type {HTMLInputElement} */ (event.target).value;

  /** @param {SubmitEvent} event */
  function chooseDates(event) {
    event.preventDefault();
    const form = new FormData(/** @type {HTMLFormElement} */ (event.target));
    const [first, last] = [String(form.get("first")), String(form.get("last"))].sort();
    const end = midnight(last);
    end.setDate(end.getDate() + 1);
    choose({ since: first, until: dateText(end) });
  }
  /** @type {(given: string | null, counted: number | undefined, less: number) => string} */
  function shown(given, counted, less) {
    const time = Number(given && DATE.test(given) ? forServer(given) : counted);
    return time ? dateText(new Date((time - less) * 1000)) : "";
  }
  const [first, last] = [shown(since, report?.since, 0), shown(until, report?.until, 1)];

  return html`<div class="actions">
    <${Choice} label="Period" name="since" value=${until ? null : since} options=${PRESETS} clear=${["until", "cursor"]} />
    <select aria-label="Month" value=${month} onChange=${(/** @type {Event} */ event) => choose(months[Number(valueOf(event))])}>
      <option value="-1" disabled>Month</option>
      ${months.map(({ label }, place) => html`<option value=${place}>${label}</option>`)}
    </select>
    <form class="actions dates" key="${first} ${last}" onSubmit=${chooseDates}>
      <input type="date" name="first" aria-label="First day" required defaultValue=${first} />
      <input type="date" name="last" aria-label="Last day" required defaultValue=${last} />
      <button class="button">Show</button>
    </form>
  </div>`;
}
