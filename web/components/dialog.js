// A modal dialog. The browser's own element traps the focus, closes on Escape, and gives the focus back.
import { html, useId, useLayoutEffect, useRef } from "../lib/ui.js";
import { Icon } from "./icons.js";

/** @param {{title: string, onClose: () => void, children: import("../lib/ui.js").Children}} props */
export function Dialog({ title, onClose, children }) {
  const element = useRef(/** @type {HTMLDialogElement | null} */ (null));
  const id = useId();
  useLayoutEffect(() => {
    const dialog = element.current;
    dialog?.showModal();
    // Back and Forward leave the page that the dialog was about.
    const close = () => dialog?.close();
    addEventListener("popstate", close);
    return () => {
      removeEventListener("popstate", close);
      close();
    };
  }, []);
  /** @param {MouseEvent} event */
  const closeOnBackdrop = (event) => event.target === element.current && onClose();

  return html`<dialog ref=${element} aria-labelledby=${id} onClose=${onClose} onMouseDown=${closeOnBackdrop}>
    <div class="dialog-body">
      <h2 id=${id}>${title}</h2>
      ${children}
      <button class="icon-button dialog-close" aria-label="Close" onClick=${onClose}><${Icon} name="close" /></button>
    </div>
  </dialog>`;
}
