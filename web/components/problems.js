// Firing alerts, each with its owner, cost and fix.
import { costOf, lasted, levelOf, titleOf, usersAtRisk } from "../lib/findings.js";
import { counted } from "../lib/format.js";
import { links } from "../lib/links.js";
import { useMe } from "../lib/session.js";
import { classes, html, useLayoutEffect, useRef, useState } from "../lib/ui.js";
import { Marked } from "./marked.js";
import { Mark } from "./icons.js";
import { AlertPlace, Owner } from "./names.js";
import { SilenceButton } from "./silence.js";

/** @typedef {import("api").AlertView} AlertView */

/** @param {{alert: AlertView}} props */
export function AlertTags({ alert }) {
  const me = useMe();
  return html`
    ${!alert.users.includes(me) && usersAtRisk(alert).includes(me) && html`<span class="tag mine">Puts you at risk</span>`}
    ${alert.silenced && html`<span class="tag">Silenced</span>`}
    ${alert.inhibited && html`<span class="tag" title="A symptom of another alert">Symptom</span>`}
    ${alert.stale && html`<span class="tag" title="Its node is down, so this is the last that was known">Stale</span>`}
  `;
}

/** The first lines of a fix, and a button for the rest if there is more. @param {{text: string}} props */
function ExpandableFix({ text }) {
  const box = useRef(/** @type {HTMLElement | null} */ (null));
  const [isCut, setCut] = useState(false);
  const [isOpen, setOpen] = useState(false);
  useLayoutEffect(() => {
    if (isOpen || !box.current) return;
    const observer = new ResizeObserver(([{ target }]) => setCut(target.scrollHeight > target.clientHeight + 1));
    observer.observe(box.current);
    return () => observer.disconnect();
  }, [text, isOpen]);
  return html`<dd>
    <p ref=${box} class=${classes(!isOpen && "clamped")}><${Marked} text=${text} copyable=${isOpen} /></p>
    ${
      isCut &&
      html`<button class="link" aria-expanded=${isOpen} onClick=${() => setOpen(!isOpen)}>
      ${isOpen ? "Show less" : "Show the whole fix"}
    </button>`
    }
  </dd>`;
}

/** @param {{alert: import("../lib/findings.js").Problem}} props */
function Problem({ alert }) {
  const cost = costOf(alert);
  return html`<li class=${classes("problem", alert.silenced && "muted")}>
    <${Mark} level=${levelOf(alert)} />
    <div class="problem-head">
      <h3><a href=${links.alert(alert.id)}>${titleOf(alert.kind)}</a></h3>
      <span class="note"><${AlertPlace} alert=${alert} /></span>
      <span class="note nowrap">for ${lasted(alert)}</span>
      <${AlertTags} alert=${alert} />
    </div>
    <${SilenceButton} alert=${alert} compact />
    <div class="problem-body">
      <p><${Marked} text=${alert.summary} />${alert.others && ` The same goes for ${counted(alert.others, "more GPU")}.`}</p>
      <dl class="problem-facts">
        ${
          (alert.users.length > 0 || alert.job) &&
          html`<div><dt>Owner</dt><dd><${Owner} users=${alert.users} job=${alert.job} /></dd></div>`
        }
        ${cost && html`<div><dt>Cost</dt><dd>${cost}</dd></div>`}
        <div class="problem-fix"><dt>Fix</dt><${ExpandableFix} text=${alert.fix} /></div>
      </dl>
    </div>
  </li>`;
}

/** @param {{alerts: AlertView[]}} props */
export const Problems = ({ alerts }) =>
  html`<ol class="problems panel">${alerts.map((alert) => html`<${Problem} key=${alert.id} alert=${alert} />`)}</ol>`;
