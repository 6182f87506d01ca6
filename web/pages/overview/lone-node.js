// An agent has only one node, so its overview has room for that node's jobs and processes.
import { apiUrl } from "../../lib/api.js";
import { links } from "../../lib/links.js";
import { html } from "../../lib/ui.js";
import { usePoll } from "../../lib/poll.js";
import { Section } from "../../components/layout.js";
import { NodeService } from "../../components/service.js";
import { loaded } from "../../components/states.js";
import { Matrix, cardsOf } from "../node/matrix.js";
import { Processes } from "../node/processes.js";

/** @param {{name: string}} props */
export function LoneNode({ name }) {
  /** @type {import("../../lib/poll.js").Polled<import("api").NodeDetail>} */
  const polled = usePoll(apiUrl(`nodes/${encodeURIComponent(name)}`));
  const history = html`<a class="button small" href=${links.node(name)}>History and details</a>`;
  return loaded(
    polled,
    (node) => html`
    <${NodeService} node=${node} />
    <${Section} title=${name} note=${cardsOf(node)} actions=${history}><${Matrix} node=${node} /><//>
    <${Processes} node=${node} gpus=${node.report?.gpus ?? []} />
  `,
  );
}
