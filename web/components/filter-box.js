// Filters whose values live in the URL: a text box, and a button that removes one.
import { onText } from "../lib/action.js";
import { setQuery } from "../lib/router.js";
import { html, useEffect, useRef, useState } from "../lib/ui.js";
import { Icon } from "./icons.js";

const TYPING_PAUSE_MS = 200;

/**
 * @param {{value: string, label: string, onChange: (text: string) => void, onSubmit?: (key: string, text: string) => void, id?: string}} props
 *   `onSubmit` follows Enter or the down arrow
 */
export function FilterBox({ value, label, onChange, onSubmit, id }) {
  const [text, setText] = useState(value);
  const timer = useRef(0);
  const reported = useRef(value);
  useEffect(() => {
    // The URL changed by other means, such as Back.
    if (value !== reported.current) setText((reported.current = value));
  }, [value]);
  useEffect(() => () => clearTimeout(timer.current), []);

  /** @param {string} typed */
  function type(typed) {
    setText(typed);
    clearTimeout(timer.current);
    timer.current = setTimeout(() => onChange((reported.current = typed)), TYPING_PAUSE_MS);
  }
  /** @param {KeyboardEvent} event */
  function submit(event) {
    if (!onSubmit || event.isComposing || !["Enter", "ArrowDown"].includes(event.key)) return;
    event.preventDefault();
    clearTimeout(timer.current);
    const typed = /** @type {HTMLInputElement} */ (event.currentTarget).value;
    if (typed !== reported.current) onChange((reported.current = typed));
    onSubmit(event.key, typed);
  }
  return html`<input id=${id} type="search" maxlength="200" autocomplete="off" spellcheck=${false} aria-label=${label}
    placeholder=${label} value=${text} onInput=${onText(type)} onKeyDown=${submit} />`;
}

/** @param {{name: string, text: string}} props `name` is the filter's in the URL */
export const ActiveFilter = ({ name, text }) => html`<button class="button small" aria-label="Remove the filter ${text}"
  onClick=${() => setQuery({ [name]: null, cursor: null })}>${text}<${Icon} name="close" /></button>`;
