// Silencing: one click opens the dialog, whose defaults are ready for the second.
import { onText, useAction } from "../lib/action.js";
import { apiUrl, refreshAll, request } from "../lib/api.js";
import { belongsTo, jobName, titleOf } from "../lib/findings.js";
import { gpuList } from "../lib/format.js";
import { limitedUser, logIn, session, useMe } from "../lib/session.js";
import { html, shared, useState } from "../lib/ui.js";
import { Dialog } from "./dialog.js";
import { Icon } from "./icons.js";
import { FormError, Notice } from "./states.js";
import { TokenField } from "./token-field.js";

/** @typedef {import("../lib/findings.js").Problem} Problem */
/** @typedef {Partial<import("api").NewSilence>} Scope */

const DURATIONS = { "1h": "1 hour", "4h": "4 hours", "1d": "1 day", "7d": "1 week", "30d": "30 days" };
const USUAL_REASON = "Known, and being dealt with";
const MATCHERS = { node: "Node", gpu: "GPU", user: "User", job: "Job" };

// The dialog belongs to the shell, so that it outlives a row that leaves its list meanwhile.
const asked = shared(/** @type {{alert?: Problem} | null} */ (null));

/** @param {{alert?: Problem, compact?: boolean}} props With no alert, the dialog asks what to match. */
export function SilenceButton({ alert, compact }) {
  const user = limitedUser();
  const style = compact ? "button small quiet" : "button";
  if (alert?.silenced) return html`<a class=${style} href="silences">See silences</a>`;
  if (alert && user && !belongsTo(alert, user)) return null;
  return html`<button class=${style} onClick=${() => asked.set({ alert })}>
    <${Icon} name="silence" />${alert ? "Silence" : "New silence"}
  </button>`;
}

/** @type {(problem: Problem) => Scope} */
const scopeOf = ({ id, others, kind, node, job }) => (others ? { kind, node, job: job?.id } : { alert_id: id });

/** @param {{alert: Problem, scope: Scope, setScope: (scope: Scope) => void}} props */
function AlertScopes({ alert, scope, setScope }) {
  const place = alert.gpus.length ? `${alert.node}, ${gpuList(alert.gpus)}` : alert.node;
  /** @type {[string, Scope][]} */
  const scopes = [[`${titleOf(alert.kind)} on ${place}`, scopeOf(alert)]];
  const every = limitedUser() ? "Every alert of yours" : "Every alert";
  if (alert.job) scopes.push([`${every} about ${jobName(alert.job)}`, { job: alert.job.id }]);
  scopes.push([`${every} on ${alert.node}`, { node: alert.node }]);
  return html`<fieldset class="field">
    <legend>What</legend>
    ${scopes.map(
      ([text, option]) => html`<label class="option">
        <input type="radio" name="scope" checked=${JSON.stringify(option) === JSON.stringify(scope)} onChange=${() => setScope(option)} />${text}
      </label>`,
    )}
  </fieldset>`;
}

/** @param {{scope: Scope, setScope: (scope: Scope) => void}} props */
function Matchers({ scope, setScope }) {
  const user = limitedUser();
  return html`<div class="form-row">
    ${Object.entries(MATCHERS).map(
      ([name, label]) => html`<label class="field">
        <span>${label}</span>
        <input name=${name} placeholder=${(name === "user" && user) || "Any"} disabled=${name === "user" && Boolean(user)}
          onInput=${onText((text) => setScope({ ...scope, [name]: text.trim() || undefined }))} />
      </label>`,
    )}
  </div>`;
}

/** @param {{alert?: Problem}} props */
function SilenceForm({ alert }) {
  const me = useMe();
  const [scope, setScope] = useState(/** @type {Scope} */ (alert ? scopeOf(alert) : {}));
  const [duration, setDuration] = useState("1d");
  const [reason, setReason] = useState("");
  const [token, setToken] = useState("");
  const { can_write: canWrite, hub } = session.use() ?? {};
  const needsToken = !canWrite;
  const close = () => asked.set(null);
  const { run, busy, error } = useAction(async () => {
    if (needsToken) await logIn(token);
    const json = { ...scope, duration, reason: reason.trim() || USUAL_REASON, author: me || undefined };
    await request(apiUrl("silences"), { method: "POST", json });
    close();
    refreshAll();
  });

  return html`<${Dialog} title=${alert ? "Silence this alert" : "New silence"} onClose=${close}>
    <form class="form" onSubmit=${run}>
      <p class="note">No messages are sent while it lasts. The alerts stay on the dashboard.</p>
      ${hub && html`<${Notice} level="warning">This silences only the agent. <a class="link" href=${hub}>Its hub</a> goes on sending.<//>`}
      <${alert ? AlertScopes : Matchers} alert=${alert} scope=${scope} setScope=${setScope} />
      <label class="field">
        <span>For</span>
        <select value=${duration} onChange=${onText(setDuration)}>
          ${Object.entries(DURATIONS).map(([value, text]) => html`<option value=${value}>${text}</option>`)}
        </select>
      </label>
      <label class="field">
        <span>Reason</span>
        <input value=${reason} maxlength="1000" placeholder=${USUAL_REASON} onInput=${onText(setReason)} />
      </label>
      ${needsToken && html`<${TokenField} value=${token} onChange=${setToken} writing />`}
      <${FormError} error=${error} />
      <div class="form-end">
        <button type="button" class="button" onClick=${close}>Cancel</button>
        <button class="button primary" aria-busy=${busy}>Silence</button>
      </div>
    </form>
  <//>`;
}

export function SilenceDialog() {
  const wanted = asked.use();
  return wanted && html`<${SilenceForm} alert=${wanted.alert} />`;
}
