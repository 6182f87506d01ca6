// The viewer's name. Unless a proxy supplies it, it is unverified and serves only to find the viewer's jobs.
import { onText, useAction } from "../lib/action.js";
import { apiUrl } from "../lib/api.js";
import { usePoll } from "../lib/poll.js";
import { claimUser } from "../lib/preferences.js";
import { go, route } from "../lib/router.js";
import { logOut, session, useMe } from "../lib/session.js";
import { html, useState } from "../lib/ui.js";
import { Dialog } from "../components/dialog.js";
import { Icon } from "../components/icons.js";

/** @param {{onClose: () => void}} props */
function WhoAreYou({ onClose }) {
  const [name, setName] = useState(useMe());
  /** @type {import("../lib/poll.js").Polled<import("api").UserList>} */
  const { data } = usePoll(apiUrl("users", { limit: 1000 }), Infinity);
  /** @param {Event} event */
  function save(event) {
    event.preventDefault();
    claimUser(name.trim());
    onClose();
    if (name.trim()) go("me");
  }
  return html`<${Dialog} title="Who are you?" onClose=${onClose}>
    <form class="form" onSubmit=${save}>
      <p class="note">Your jobs and problems then have a page of their own, and are marked on the others. Only this browser remembers it.</p>
      <label class="field">
        <span>User name on the cluster</span>
        <input list="users" autocomplete="off" autocapitalize="off" value=${name} onInput=${onText(setName)} />
      </label>
      <datalist id="users">${data?.users.map((user) => html`<option value=${user.name} />`)}</datalist>
      <div class="form-end">
        <button type="button" class="button" onClick=${onClose}>Cancel</button>
        <button class="button primary">Save</button>
      </div>
    </form>
  <//>`;
}

/** @param {{class: string, children: import("../lib/ui.js").Children}} props A button that opens the dialog. */
export function AskName({ class: style, children }) {
  const [asking, setAsking] = useState(false);
  return html`
    <button class=${style} onClick=${() => setAsking(true)}>${children}</button>
    ${asking && html`<${WhoAreYou} onClose=${() => setAsking(false)} />`}
  `;
}

export function Identity() {
  const me = useMe();
  const isOpen = route.use().parts[0] === "me";
  if (!me) return html`<${AskName} class="button quiet"><${Icon} name="user" />I am…<//>`;
  return html`<a class="button quiet me" href="me" aria-current=${isOpen ? "page" : null}>
    <${Icon} name="user" />My jobs<span class="note clip">${me}</span>
  </a>`;
}

export function LogInOrOut() {
  const current = session.use();
  const { run } = useAction(logOut);
  if (current?.logged_in) return html`<button class="link" onClick=${run}>Log out</button>`;
  return html`<a class="link" href="login">Log in</a>`;
}
