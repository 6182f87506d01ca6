// The viewer's own page, at an address that is the same for everyone, so that a site's wiki can link to it.
import { useMe } from "../../lib/session.js";
import { html } from "../../lib/ui.js";
import { useTitle } from "../../components/layout.js";
import { Empty } from "../../components/states.js";
import { AskName } from "../../shell/identity.js";
import { UserPage } from "./user.js";

function Nameless() {
  useTitle("My jobs");
  return html`<${Empty} page icon="user" title="Whose jobs should this page show?">
    <${AskName} class="button primary">Give your user name<//>
  <//>`;
}

export function MyPage() {
  const me = useMe();
  return me ? html`<${UserPage} key=${me} name=${me} />` : html`<${Nameless} />`;
}
