import { useState } from "./ui.js";

/**
 * Something that a form or a button asks of the server, with whether it is under way and why it failed.
 * @param {() => Promise<void>} action
 */
export function useAction(action) {
  const [state, setState] = useState(/** @type {{busy?: boolean, error?: Error}} */ ({}));
  /** @param {Event} [event] */
  async function run(event) {
    event?.preventDefault();
    if (state.busy) return;
    setState({ busy: true });
    try {
      await action();
      setState({});
    } catch (error) {
      setState({ error: /** @type {Error} */ (error) });
    }
  }
  return { ...state, run };
}

/** @type {(set: (value: string) => void) => (event: Event) => void} */
export const onText = (set) => (event) => set(/** @type {HTMLInputElement} */ (event.currentTarget).value);

/**
 * Ignores the second click of a double-click, by when another row's button may have moved under the pointer.
 * @type {(run: (event: Event) => unknown) => (event: MouseEvent) => unknown}
 */
export const once = (run) => (event) => event.detail < 2 && run(event);
