// The shell around every page.
//
// web/ is served as it stands, with no build step. `npm run check` checks its format, lint and types, and takes the
// API's types from the server's OpenAPI document. `npm run vendor` copies package.json's libraries into web/vendor/.
import { reachable } from "./lib/api.js";
import { startFocus } from "./lib/focus.js";
import { isOverview, route, startRouter } from "./lib/router.js";
import { session, sessionError, startSession } from "./lib/session.js";
import { classes, html, render, shared, useEffect, useErrorBoundary, useRef } from "./lib/ui.js";
import { dotted } from "./components/layout.js";
import { NotReady } from "./components/not-ready.js";
import { SilenceDialog } from "./components/silence.js";
import { Empty, Notice, loaded } from "./components/states.js";
import { LoginPage } from "./pages/login.js";
import { OverviewPage } from "./pages/overview/page.js";
import { LogInOrOut } from "./shell/identity.js";
import { Top } from "./shell/top.js";

// The other pages are fetched after this delay, so as not to slow a large overview. An earlier click fetches them at
// once.
const PREFETCH_AFTER_MS = 4000;
const MIN_MS_BETWEEN_RELOADS = 30_000; // a module that is really missing must not make the page flicker

const otherPages = shared(/** @type {typeof import("./pages/routes.js") | Error | null} */ (null));
const fetchOtherPages = () => import("./pages/routes.js").then(otherPages.set, otherPages.set);

/** A browser never fetches a module again once it has failed, so the page reloads when the server answers again. */
function NotFetched() {
  const online = reachable.use();
  const current = session.use();
  const failedAt = useRef(current);
  useEffect(() => {
    const [visit] = /** @type {PerformanceNavigationTiming[]} */ (performance.getEntriesByType("navigation"));
    const isAnswering = online && current !== failedAt.current;
    const hasJustReloaded = visit?.type === "reload" && performance.now() < MIN_MS_BETWEEN_RELOADS;
    if (isAnswering && !hasJustReloaded) location.reload();
  }, [online, current]);
  return html`<${Broken} cause="Its files did not arrive from the server. It tries again by itself." />`;
}

/** @param {{cause: string}} props */
const Broken = ({ cause }) => html`<${Empty} page icon="offline" title="This page could not be drawn">
  <p>${cause}</p>
  <button class="button" onClick=${() => location.reload()}>Reload</button>
<//>`;

/** @param {{parts: string[]}} props */
function Page({ parts }) {
  const others = otherPages.use();
  const [error, recover] = useErrorBoundary(reportError);
  useEffect(() => error && recover(), [parts]);
  if (error) return html`<${Broken} cause=${error.message} />`;
  if (isOverview(parts)) return html`<${OverviewPage} />`;
  if (others instanceof Error) return html`<${NotFetched} />`;
  if (!others) fetchOtherPages();
  return loaded({ data: others }, (pages) => pages?.pageFor(parts));
}

/** @param {{current: import("api").Session, parts: string[]}} props */
function Content({ current, parts }) {
  const firstVersion = useRef(current.version);
  if (!current.can_read || parts[0] === "login") return html`<${LoginPage} />`;
  return html`
    ${
      current.version !== firstVersion.current &&
      html`<${Notice}>gpuwatch is now at version ${current.version}.${" "}
      <button class="link" onClick=${() => location.reload()}>Reload the page</button><//>`
    }
    ${!isOverview(parts) && html`<${NotReady} />`}
    ${current.notices.map((notice) => html`<${Notice} level="warning">${notice}<//>`)}
    <${Page} parts=${parts} />
  `;
}

function App() {
  const [current, error, online, { parts }] = [session.use(), sessionError.use(), reachable.use(), route.use()];

  return html`
    <${Top} />
    <main tabindex="-1" class=${classes(isOverview(parts) && "full", !online && "stale")}>
      ${loaded({ data: current, error: current ? undefined : error }, (data) => html`<${Content} current=${data} parts=${parts} />`, { page: true })}
    </main>
    <footer class="footer note">
      ${
        current?.can_read &&
        dotted(
          `gpuwatch ${current.version}`,
          html`<a class="link" href="api/v1/openapi.json">API</a>`,
          (current.logged_in || !current.can_write) && html`<${LogInOrOut} />`,
        )
      }
    </footer>
    <${SilenceDialog} />
  `;
}

startRouter();
startFocus();
startSession();
render(html`<${App} />`, /** @type {HTMLElement} */ (document.getElementById("app")));
setTimeout(fetchOtherPages, PREFETCH_AFTER_MS);
