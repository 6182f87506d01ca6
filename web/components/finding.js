import { titleOf } from "../lib/findings.js";
import { sentenceCase } from "../lib/format.js";
import { html } from "../lib/ui.js";
import { Marked } from "./marked.js";

/** @param {{lines: readonly string[]}} props */
export const Evidence = ({ lines }) =>
  html`<ul class="evidence">${lines.map((line) => html`<li><${Marked} text=${line} /></li>`)}</ul>`;

/** @param {{text: string}} props */
export const Fix = ({ text }) => html`<p class="fix"><${Marked} text=${text} copyable /></p>`;

/** @param {{finding: import("api").Finding, first: boolean}} props */
function Cause({ finding, first }) {
  return html`<li class="cause panel padded stack tight">
    <div class="actions">
      <h2>${titleOf(finding.kind)}</h2>
      ${first && html`<span class="tag mine">Likeliest</span>`}
      <span class="tag">${sentenceCase(finding.confidence)} confidence</span>
    </div>
    <p><${Marked} text=${finding.summary} /></p>
    ${finding.evidence.length > 0 && html`<div><h3>Evidence</h3><${Evidence} lines=${finding.evidence} /></div>`}
    <div><h3>What to do</h3><${Fix} text=${finding.fix} /></div>
  </li>`;
}

/** @param {{findings: readonly import("api").Finding[]}} props The likeliest cause comes first. */
export const CauseList = ({ findings }) => html`<ol class="stack tight">
  ${findings.map((finding, place) => html`<${Cause} finding=${finding} first=${place === 0 && findings.length > 1} />`)}
</ol>`;
