import { html } from "../lib/ui.js";
import { Marked } from "./marked.js";

/** @param {{lines: readonly string[]}} props */
export const Evidence = ({ lines }) =>
  html`<ul class="evidence">${lines.map((line) => html`<li><${Marked} text=${line} /></li>`)}</ul>`;

/** @param {{text: string}} props */
export const Fix = ({ text }) => html`<p class="fix"><${Marked} text=${text} copyable /></p>`;
