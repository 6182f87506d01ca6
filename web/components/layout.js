// The parts that every page is built from.
import { here } from "../lib/router.js";
import { classes, html, useEffect } from "../lib/ui.js";

/** @typedef {import("../lib/ui.js").Children} Children */

/** @param {string} title */
export function useTitle(title) {
  useEffect(() => {
    document.title = `${title} · gpuwatch`;
  }, [title]);
}

/** @param {{title: string, trail?: [string, string][], mark?: Children, about?: Children, children?: Children}} props */
export function PageHead({ title, trail = [], mark, about, children }) {
  useTitle(title);
  return html`<div class="page-head">
    <div class="page-title">
      ${
        trail.length > 0 &&
        html`<nav class="trail" aria-label="Breadcrumb">${trail.map(([name, href]) => html`<a href=${href}>${name}</a>`)}</nav>`
      }
      <h1>${mark}<span>${title}</span></h1>
      ${about && html`<p class="about">${about}</p>`}
    </div>
    ${children && html`<div class="actions">${children}</div>`}
  </div>`;
}

/** @param {{title: string, note?: Children, actions?: Children, children: Children}} props */
export function Section({ title, note, actions, children }) {
  return html`<section class="section">
    <div class="section-head">
      <h2>${title}</h2>
      ${note && html`<span class="note">${note}</span>`}
      ${actions && html`<div class="actions">${actions}</div>`}
    </div>
    ${children}
  </section>`;
}

/** @typedef {{label: string, value: Children, note?: Children, tone?: string | false}} Stat */

/** @param {{stats: Stat[]}} props */
export function Stats({ stats }) {
  return html`<dl class="stats panel">
    ${stats.map(
      ({ label, value, note, tone }) => html`<div key=${label}>
        <dt>${label}</dt>
        <dd class=${classes("stat", tone)}>${value}</dd>
        ${note && html`<dd class="note">${note}</dd>`}
      </div>`,
    )}
  </dl>`;
}

/** @param {{facts: [string, Children][]}} props Those with no value are left out. */
export function Facts({ facts }) {
  return html`<dl class="facts">
    ${facts.map(([name, value]) => value && html`<div key=${name}><dt>${name}</dt><dd>${value}</dd></div>`)}
  </dl>`;
}

/**
 * Links that set one parameter of the page's URL.
 * @param {{label: string, name: string, value: string | null, options: [string, string][], clear?: string[]}} props
 */
export function Choice({ label, name, value, options, clear = [] }) {
  const cleared = Object.fromEntries(clear.map((other) => [other, null]));
  return html`<div class="choice" role="group" aria-label=${label}>
    ${options.map(
      ([option, text]) =>
        html`<a href=${here({ ...cleared, [name]: option })} aria-current=${option === value ? "true" : null}>${text}</a>`,
    )}
  </div>`;
}

/** @param {Children[]} parts Those that are empty are left out, with their dot. */
export const dotted = (...parts) =>
  parts.filter(Boolean).map((part, place) => html`${place > 0 && html`<span class="dot"> · </span>`}${part}`);
