import { useAction } from "../lib/action.js";
import { go, route } from "../lib/router.js";
import { logIn } from "../lib/session.js";
import { html, useEffect, useRef, useState } from "../lib/ui.js";
import { useTitle } from "../components/layout.js";
import { FormError } from "../components/states.js";
import { TokenField } from "../components/token-field.js";

/** Stands in for any page until the visitor may read, so that a link still leads where it pointed. */
export function LoginPage() {
  useTitle("Log in");
  const [token, setToken] = useState("");
  const form = useRef(/** @type {HTMLElement | null} */ (null));
  const { parts, query } = route.use();
  const onPurpose = parts[0] === "login";
  const { run, busy, error } = useAction(async () => {
    await logIn(token);
    if (onPurpose) go(["silences", "alerts/delivery"].find((page) => page === query.get("next")) ?? "./");
  });
  useEffect(() => /** @type {HTMLElement | undefined} */ (form.current?.querySelector("[type=password]"))?.focus(), []);

  return html`<form class="login panel form" ref=${form} onSubmit=${run}>
    <div>
      <h1>Log in</h1>
      <p class="about">${onPurpose ? "A token lets you silence alerts." : "This dashboard needs a token. Its admin has one."}</p>
    </div>
    <${TokenField} value=${token} onChange=${setToken} writing=${onPurpose} />
    <${FormError} error=${error} />
    <button class="button primary" aria-busy=${busy}>Log in</button>
  </form>`;
}
