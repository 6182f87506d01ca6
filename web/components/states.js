// What a page shows in place of its content: nothing yet, nothing at all, or an error.
import { html } from "../lib/ui.js";
import { Icon, Mark } from "./icons.js";

/** @typedef {import("../lib/ui.js").Children} Children */

/** @param {{icon?: import("./icons.js").IconName, title: string, page?: boolean, children?: Children}} props */
export function Empty({ icon, title, page, children }) {
  return html`<div class=${page ? "empty" : "empty panel"}>
    ${icon && html`<span class="empty-icon"><${Icon} name=${icon} /></span>`}
    <${page ? "h1" : "p"} class="empty-title">${title}<//>
    ${children && html`<div class="empty-text">${children}</div>`}
  </div>`;
}

/** @param {{level?: string, children: Children}} props */
export const Notice = ({ level = "info", children }) =>
  html`<div class="notice ${level}"><${Mark} level=${level} /><div>${children}</div></div>`;

/** @param {{error?: Error}} props */
export const FormError = ({ error }) =>
  error && html`<div role="alert"><${Notice} level="critical">${error.message}<//></div>`;

/** @param {{error: import("../lib/api.js").ApiError, page?: boolean}} props */
function Failure({ error, page }) {
  if (error.status === 404) {
    return html`<${Empty} page=${page} icon="search" title="Not found">
      <p>${error.message}</p>
      ${page && html`<a class="button" href="./">Go to the overview</a>`}
    <//>`;
  }
  if (error.status === 400 && location.search) {
    return html`<${Empty} page=${page} icon="search" title="This address asks for something that cannot be shown">
      <p>${error.message}</p>
      <a class="button" href=${location.pathname}>Reset this page</a>
    <//>`;
  }
  return html`<${Empty} page=${page} icon="offline" title="This could not be loaded">
    <p>${error.message} Trying again by itself.</p>
  <//>`;
}

/**
 * Draws `content` once there is data. A later failure leaves the data on screen, and says that it is old.
 * @template T
 * @param {import("../lib/poll.js").Polled<T>} polled
 * @param {(data: T) => Children} content
 * @param {{page?: boolean}} [options] `page` when it stands for the whole page
 */
export function loaded({ data, error }, content, { page } = {}) {
  if (!data) {
    return error
      ? html`<${Failure} error=${error} page=${page} />`
      : html`<div class="loading" role="status">Loading…</div>`;
  }
  // The shell already says so when the whole server is gone.
  const notice = error?.status
    ? html`<${Notice} level="warning">This is no longer up to date. ${error.message}<//>`
    : null;
  return html`${notice}${content(data)}`;
}
