// Back and Forward return to where a page was left. The browser's own way fails, as the page is empty until its data comes.

// By this time a page has its full height, and later growth should not move the reader.
const SETTLE_MS = 10_000;
const USER_INPUT_EVENTS = ["wheel", "touchstart", "pointerdown", "keydown"];

/** How far each entry of the browser's history was scrolled, by the key that is its state. */
const positions = /** @type {Map<unknown, number>} */ (new Map());
let entry = history.state;
let target = 0;
let timer = 0;
const growth = new ResizeObserver(() => scrollTo(0, target));

function stopRestoring() {
  growth.disconnect();
  clearTimeout(timer);
}

/** Call it once the history has moved to another entry, before the page is drawn. */
export function leaveEntry() {
  stopRestoring();
  positions.set(entry, scrollY);
  entry = history.state;
}

export function restoreScroll() {
  target = positions.get(entry) ?? 0;
  growth.observe(document.body);
  timer = setTimeout(stopRestoring, SETTLE_MS);
}

export function startScroll() {
  for (const name of USER_INPUT_EVENTS) addEventListener(name, stopRestoring, { passive: true });
  // The positions are lost with the document, so a reload is left to the browser.
  addEventListener("pageshow", () => (history.scrollRestoration = "manual"));
  addEventListener("pagehide", () => (history.scrollRestoration = "auto"));
}
