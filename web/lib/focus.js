// Keeps the keyboard's place when the page is redrawn, and keeps it out from under the top bar.

const GAP_BELOW_BAR_PX = 8;

/** The focused element and its ancestors, and its position in its parent. A removed element no longer knows those. */
let focused = /** @type {{path: HTMLElement[], position: number} | null} */ (null);

/** @param {Element | null | undefined} element Any element, not only a control. The page does not scroll. */
export function moveFocus(element) {
  if (!(element instanceof HTMLElement)) return;
  if (element.tabIndex < 0) element.tabIndex = -1;
  element.focus({ preventScroll: true });
}

/** @param {FocusEvent} event */
function remember(event) {
  const path = event.composedPath().filter((target) => target instanceof HTMLElement);
  focused = { path, position: [...(path[1]?.children ?? [])].indexOf(path[0]) };
  leaveRoomFor(path[0]);
}

/**
 * Sets the room that the browser leaves at the top when it scrolls to `element`. The bar's height depends on its
 * banners, and on a phone it scrolls away. Its own controls get no room, or focusing one would scroll the page.
 * @param {EventTarget | null} element
 */
function leaveRoomFor(element) {
  const bar = document.querySelector(".top");
  const covered = element instanceof Node && !bar?.contains(element) ? (bar?.getBoundingClientRect().bottom ?? 0) : 0;
  document.documentElement.style.scrollPaddingTop = `${covered > 0 ? covered + GAP_BELOW_BAR_PX : 0}px`;
}

/** A row that has moved gets the focus back. For a control that is gone, its replacement does, or else what held it. */
function restore() {
  if (!focused || document.activeElement !== document.body) return;
  const { path, position } = focused;
  const kept = path.find((element) => element.isConnected);
  const replacement = kept === path[1] && kept.children[position];
  if (replacement instanceof HTMLElement && replacement.tabIndex >= 0) moveFocus(replacement);
  else moveFocus(kept === path[0] || kept?.closest("main, dialog") ? kept : document.querySelector("main"));
}

export function startFocus() {
  addEventListener("focusin", remember);
  addEventListener("focusout", (event) => {
    leaveRoomFor(event.relatedTarget); // the browser scrolls before it sends `focusin`
    // `restore` runs before this timer, so if nothing has the focus by then, the user took it away on purpose.
    setTimeout(() => document.activeElement === document.body && (focused = null));
  });
  new MutationObserver(restore).observe(document.body, { childList: true, subtree: true });
}
