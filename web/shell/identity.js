// The viewer's name. Unless a proxy supplies it, it is unverified and serves only to mark the viewer's jobs.
import { onText, useAction } from "../lib/action.js";
import { apiUrl } from "../lib/api.js";
import { links } from "../lib/links.js";
import { usePoll } from "../lib/poll.js";
import { claimUser } from "../lib/preferences.js";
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
  }
  return html`<${Dialog} title="Who are you?" onClose=${onClose}>
    <form class="form" onSubmit=${save}>
      <p class="note">Your jobs and problems are then marked on every page. Only this browser remembers it.</p>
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

export function Identity() {
  const me = useMe();
  const [asking, setAsking] = useState(false);
  const label = html`<${Icon} name="user" /><span class="clip">${me || "I am…"}</span>`;
  if (session.get()?.user) return html`<a class="button quiet" href=${links.user(me)}>${label}</a>`;
  return html`
    <button class="button quiet" onClick=${() => setAsking(true)}>${label}</button>
    ${asking && html`<${WhoAreYou} onClose=${() => setAsking(false)} />`}
  `;
}

export function LogInOrOut() {
  const current = session.use();
  const { run } = useAction(logOut);
  if (current?.logged_in) return html`<button class="link" onClick=${run}>Log out</button>`;
  return html`<a class="link" href="login">Log in</a>`;
}
