// Paste a log, read the cause.
import { onText, useAction } from "../lib/action.js";
import { apiUrl, request } from "../lib/api.js";
import { html, shared, useRef } from "../lib/ui.js";
import { CauseList } from "../components/finding.js";
import { PageHead } from "../components/layout.js";
import { Empty, FormError } from "../components/states.js";

/** @typedef {import("api").Finding} Finding */
/** @typedef {import("api").Explanation} Explanation */

const MAX_LOG_SIZE = 2_000_000;
const NOTHING_FOUND =
  "This text shows no error that ended a job, and no problem with a GPU. If a job did fail, its error went elsewhere: " +
  "to its other output file, another rank's log or the scheduler's record.";
const EXAMPLE = `$ CUDA_VISIBLE_DEVICES=2,3 python train.py --device cuda:3
Traceback (most recent call last):
  File "train.py", line 41, in <module>
    model = model.to(args.device)
RuntimeError: CUDA error: invalid device ordinal
`;

// These outlive the page, so that a look at another one loses nothing. Logs stay out of the URL and of storage.
const pasted = shared("");
const answer = shared(/** @type {{text: string, explanation: Explanation} | null} */ (null));

/** @param {{explanation: Explanation | null}} props */
function Causes({ explanation }) {
  const { findings, note } = explanation ?? {};
  if (findings?.length) return html`<${CauseList} findings=${findings} />`;
  if (findings) {
    return html`<${Empty} icon="search" title="No failure found">
      <p>${note || NOTHING_FOUND}</p>
    <//>`;
  }
  return html`<${Empty} icon="chip" title="The cause appears here">
    <p>Logs, tracebacks, <code>dmesg</code> and <code>nvidia-smi</code> tables all work, alone or mixed. The text is read by this server and not kept.</p>
  <//>`;
}

export function ExplainPage() {
  const text = pasted.use();
  const answered = answer.use();
  const results = useRef(/** @type {HTMLElement | null} */ (null));
  const { run, busy, error } = useAction(async () => {
    answer.set(null);
    const asked = pasted.get();
    // The Blob replaces half a surrogate pair, which JSON would pass on.
    const json = { text: await new Blob([asked]).text() };
    if (new Blob([JSON.stringify(json)]).size > MAX_LOG_SIZE)
      throw new Error("That is over 2 MB. Paste the part around the first error, or run gpuwatch explain on the file.");
    answer.set({ text: asked, explanation: await request(apiUrl("explain"), { method: "POST", json }) });
    results.current?.scrollIntoView({ block: "nearest" });
  });
  /** @param {KeyboardEvent} event */
  const submitOnControlEnter = (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && run(event);
  const tryExample = () => {
    pasted.set(EXAMPLE);
    run();
  };

  return html`
    <${PageHead} title="Explain" about="Paste what a failed job printed, and read why it failed." />
    <div class="explain">
      <form class="stack tight" onSubmit=${run}>
        <textarea aria-label="Log" required spellcheck=${false} placeholder="RuntimeError: CUDA out of memory. Tried to allocate…"
          value=${text} onInput=${onText(pasted.set)} onKeyDown=${submitOnControlEnter}></textarea>
        <${FormError} error=${error} />
        <div class="actions">
          <button class="button primary" aria-busy=${busy}>${busy ? "Reading…" : "Explain"}</button>
          ${!text && html`<button type="button" class="button" onClick=${tryExample}>Try an example</button>`}
        </div>
      </form>
      <div ref=${results} aria-live="polite"><${Causes} explanation=${answered?.text === text ? answered.explanation : null} /></div>
    </div>
  `;
}
