// A finding's sentences, in which `backticks` mark what is to be typed, and the buttons that copy it.
import { classes, html, useEffect, useState } from "../lib/ui.js";
import { Icon } from "./icons.js";

const CONFIRM_MS = 1500;

/**
 * The clipboard API exists only on HTTPS and localhost, and many clusters are served over plain HTTP.
 * @param {string} text
 */
async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    /** @param {ClipboardEvent} event */
    const supply = (event) => {
      event.clipboardData?.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", supply);
    const copied = document.execCommand("copy");
    document.removeEventListener("copy", supply);
    return copied;
  }
}

/** @param {string} text @returns {[copied: boolean, copy: () => void]} */
function useCopy(text) {
  const [copied, setCopied] = useState(false);
  useEffect(() => {
    if (!copied) return;
    const timer = setTimeout(() => setCopied(false), CONFIRM_MS);
    return () => clearTimeout(timer);
  }, [copied]);
  return [copied, () => copy(text).then(setCopied)];
}

/** @param {{text: string, label: string}} props */
export function CopyButton({ text, label }) {
  const [copied, run] = useCopy(text);
  return html`<button class="button small" onClick=${run} aria-live="polite">
    <${Icon} name=${copied ? "check" : "copy"} />${copied ? "Copied" : label}
  </button>`;
}

/** @param {{text: string}} props */
function Snippet({ text }) {
  const [copied, run] = useCopy(text);
  return html`<code class=${classes("snippet", copied && "copied")}>${text}<button
    onClick=${run} title="Copy" aria-label=${copied ? "Copied" : `Copy ${text}`}
  ><${Icon} name=${copied ? "check" : "copy"} /></button></code>`;
}

/** @param {{text: string, copyable?: boolean}} props */
export function Marked({ text, copyable }) {
  return text.split(/`([^`]+)`/).map((part, place) => {
    if (place % 2 === 0) return part;
    return copyable ? html`<${Snippet} text=${part} />` : html`<code>${part}</code>`;
  });
}
