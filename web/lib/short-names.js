// Shortens a cluster's node names by leaving out what they share, since the part that differs can be anywhere:
// `ip-10-0-12-34.us-west-2.compute.internal`, `rack12-gpu-node-hgx-03`.

// A part ends after a separator, or where a number follows a long word.
const PART_END = /(?<=[-._])|(?<=[a-z]{8})(?=\d)/i;

/** @type {(part: string, place: number) => string} */
const keyOf = (part, place) => `${place} ${part}`;

/**
 * The name, and then ever shorter forms until one fits. Each leaves out the parts that most names have.
 * @param {string[]} parts @param {Map<string, number>} uses @param {number} maxLength
 */
function shorterForms(parts, uses, maxLength) {
  const counts = parts.map((part, place) => uses.get(keyOf(part, place)) ?? 0);
  const forms = [];
  for (const maxUses of [...new Set(counts)].sort((a, b) => b - a)) {
    const form = parts.map((part, place) => (counts[place] > maxUses ? "…" : part)).join("");
    forms.push(form.replace(/[-._]?…+/g, "…"));
    if (forms[forms.length - 1].length <= maxLength) break;
  }
  return forms;
}

/**
 * A label for each name, in the same order. No two are alike, so one may stay longer than `maxLength`.
 * @param {string[]} names @param {number} maxLength
 */
export function shortNames(names, maxLength) {
  if (names.every((name) => name.length <= maxLength)) return names;
  const split = names.map((name) => name.split(PART_END));
  /** @type {Map<string, number>} */
  const uses = new Map();
  for (const key of split.flatMap((parts) => parts.map(keyOf))) uses.set(key, (uses.get(key) ?? 0) + 1);

  const forms = split.map((parts) => shorterForms(parts, uses, maxLength));
  for (;;) {
    const labels = forms.map((own) => own[own.length - 1]);
    const seen = new Set();
    const repeated = new Set(labels.filter((label) => seen.has(label) || !seen.add(label)));
    const ambiguous = forms.filter((own, place) => own.length > 1 && repeated.has(labels[place]));
    if (!ambiguous.length) return labels;
    for (const own of ambiguous) own.pop();
  }
}
