import { moveFocus } from "../lib/focus.js";
import { here, route } from "../lib/router.js";
import { html } from "../lib/ui.js";

/** @param {MouseEvent} event The reader goes on from the top of the list, with the keyboard too. */
function goToTop(event) {
  const list = /** @type {Element} */ (event.currentTarget).closest("section, main");
  // The router goes first. It notes the place for Back, and leaves alone a click that opens another tab.
  setTimeout(() => {
    if (!event.defaultPrevented) return;
    moveFocus(list);
    list?.scrollIntoView();
  });
}

/** @param {{next: string | null}} props */
export function Pager({ next }) {
  const later = route.use().query.has("cursor");
  if (!next && !later) return null;
  return html`<div class="actions">
    ${later && html`<a class="button" href=${here({ cursor: null })} onClick=${goToTop}>First page</a>`}
    ${next && html`<a class="button" href=${here({ cursor: next })} onClick=${goToTop}>Next page</a>`}
  </div>`;
}
