// Every page but the overview. They are fetched after it has been drawn, since they bring the chart library.
import { html } from "../lib/ui.js";
import { useTitle } from "../components/layout.js";
import { Empty } from "../components/states.js";
import { DeliveryPage } from "./alerts/delivery.js";
import { AlertPage } from "./alerts/detail.js";
import { AlertsPage } from "./alerts/list.js";
import { PostMortemPage, PostMortemsPage } from "./alerts/postmortems.js";
import { SilencesPage } from "./alerts/silences.js";
import { ExplainPage } from "./explain.js";
import { GpuPage } from "./gpu.js";
import { CardPage } from "./health/card.js";
import { HealthPage } from "./health/page.js";
import { NodePage } from "./node/page.js";
import { JobPage } from "./owner/job.js";
import { MyPage } from "./owner/me.js";
import { UserPage } from "./owner/user.js";
import { UsagePage } from "./usage/page.js";

function NoSuchPage() {
  useTitle("Not found");
  return html`<${Empty} page icon="search" title="There is no such page"><a class="button" href="./">Go to the overview</a><//>`;
}

/** @param {string[]} parts after `alerts` */
function alertsPage([first, second]) {
  if (!first) return html`<${AlertsPage} />`;
  if (first === "delivery") return html`<${DeliveryPage} />`;
  if (first === "postmortems")
    return second ? html`<${PostMortemPage} key=${second} id=${second} />` : html`<${PostMortemsPage} />`;
  return html`<${AlertPage} key=${first} id=${first} />`;
}

/**
 * The keys keep one node's or job's data from showing under another's name while it loads.
 * @param {string[]} parts of the URL's path
 */
export function pageFor([section, ...rest]) {
  const name = rest.join("/");
  if (section === "nodes" && rest.length === 1) return html`<${NodePage} key=${name} name=${name} />`;
  if (section === "nodes" && rest[1] === "gpus" && rest[2])
    return html`<${GpuPage} key=${rest[0]} name=${rest[0]} gpu=${rest[2]} />`;
  if (section === "jobs" && name) return html`<${JobPage} key=${name} id=${name} />`;
  if (section === "users" && name) return html`<${UserPage} key=${name} name=${name} />`;
  if (section === "me" && !name) return html`<${MyPage} />`;
  if (section === "alerts") return alertsPage(rest);
  if (section === "silences") return html`<${SilencesPage} />`;
  if (section === "health" && !name) return html`<${HealthPage} />`;
  if (section === "cards" && name) return html`<${CardPage} key=${name} name=${name} />`;
  if (section === "usage") return html`<${UsagePage} />`;
  if (section === "explain") return html`<${ExplainPage} />`;
  return html`<${NoSuchPage} />`;
}
