// What the Health page and a card's page have in common.
import { clock, date, number, sentenceCase } from "../../lib/format.js";
import { links } from "../../lib/links.js";
import { classes, html } from "../../lib/ui.js";

/** @type {Record<string, string>} */
const TONES = { drain: "critical", degraded: "warning" };

/** @param {{verdict: import("api").Verdict | null}} props Says what to do next, if anything is to be done. */
export function VerdictTag({ verdict }) {
  if (!verdict) return html`<span class="tag">Removed</span>`;
  if (!verdict.next_action)
    return html`<span class="note" title=${verdict.reason}>${sentenceCase(verdict.health)}</span>`;
  return html`<span class=${classes("tag", TONES[verdict.health])} title=${verdict.reason}>${sentenceCase(verdict.next_action)}</span>`;
}

/** @param {{verdict: import("api").Verdict}} props */
export const Reason = ({ verdict }) =>
  verdict.alert_id ? html`<a class="link" href=${links.alert(verdict.alert_id)}>${verdict.reason}</a>` : verdict.reason;

/** @param {import("api").FaultPattern} pattern */
export const patternText = ({ title, count }) => (count > 1 ? `${title} (${number(count)}\u00a0times)` : title);

/** @param {number} time A record lasts more than a year, so a date in another year names it. */
export function dateInAnyYear(time) {
  const year = new Date(time * 1000).getFullYear();
  return year === new Date().getFullYear() ? date(time) : `${date(time)}, ${year}`;
}

/** @param {number} time */
export const dateTimeInAnyYear = (time) => `${dateInAnyYear(time)}, ${clock(time)}`;

/** @param {{locations: readonly import("api").CardLocation[]}} card */
export const lastLocation = ({ locations }) => locations[locations.length - 1];
