// GPU-hours, energy and cost as stats, for the pages of a job, a user and usage.
import { MIN_SHOWN, decimal, money, percent } from "../lib/format.js";

/** @param {import("api").Usage} usage @returns {import("./layout.js").Stat[]} */
export function usageStats({ held_hours: held, used_hours: used, wasted_hours: wasted }) {
  /** @param {number} hours */
  const share = (hours) => held > 0 && `${percent((100 * hours) / held)} of held`;
  return [
    { label: "Held", value: decimal(held), note: "GPU-hours" },
    { label: "Used", value: decimal(used), note: share(used) },
    { label: "Wasted", value: decimal(wasted), note: share(wasted), tone: wasted >= MIN_SHOWN && "text-warning" },
  ];
}

/** @param {import("api").Usage} usage */
export const weightedStat = (usage) => ({
  label: "Weighted",
  value: decimal(usage.weighted_hours),
  note: `at ${percent(usage.mean_utilization)} utilization`,
});

/** @type {(usage: import("api").Usage, currency?: string | null) => import("./layout.js").Stat[]} */
export function costStats({ energy_kwh: energy, cost, unpriced_hours: unpriced }, currency) {
  const note = unpriced ? `${currency}, without ${decimal(unpriced)} unpriced GPU-hours` : currency;
  return [
    { label: "Energy", value: decimal(energy), note: "kWh while held" },
    ...(currency == null ? [] : [{ label: "Cost", value: money(cost), note }]),
  ];
}
