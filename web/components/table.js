// A table that sorts by any column, and keeps its order in the URL.
import { byName } from "../lib/format.js";
import { route, setQuery } from "../lib/router.js";
import { classes, html } from "../lib/ui.js";
import { Icon } from "./icons.js";

/**
 * @template T
 * @typedef {object} Column
 * @property {string} title
 * @property {string} [key] its name in the URL, where that is not its title
 * @property {(row: T) => import("../lib/ui.js").Children} cell
 * @property {(row: T) => string | number | null | undefined} [sort]
 * @property {boolean} [numeric] aligned right, and sorted from the largest first
 * @property {string} [class] `wide` takes the spare width, and `minor` is left out on a phone
 */

/** @param {{title: string, key?: string}} column */
const nameOf = (column) => column.key ?? column.title.toLowerCase().replaceAll(" ", "-");

/**
 * Unknown values come last in either direction.
 * @template T
 * @param {readonly T[]} rows @param {NonNullable<Column<T>["sort"]>} value @param {number} direction
 */
function sorted(rows, value, direction) {
  return [...rows].sort((first, second) => {
    const [a, b] = [value(first), value(second)];
    if (a == null || b == null) return Number(a == null) - Number(b == null);
    return direction * (typeof a === "number" && typeof b === "number" ? a - b : byName(String(a), String(b)));
  });
}

/**
 * @template T
 * @param {{label: string, columns: Column<T>[], rows: readonly T[], rowKey: (row: T) => string, order?: string, presorted?: boolean, maxRows?: number}} props
 *   `presorted` rows are one page of a list that the server sorts, so a new order starts from its first page
 */
export function Table({ label, columns, rows, rowKey, order = "", presorted, maxRows }) {
  const chosen = route.use().query.get("sort") ?? order;
  const descending = chosen.startsWith("-");
  const active = columns.find((column) => nameOf(column) === chosen.replace(/^-/, ""));
  /** @param {Column<T>} column */
  const style = (column) => classes(column.numeric && "numeric", column.class);

  /** @param {Column<T>} column */
  function heading(column) {
    if (!column.sort) return html`<th scope="col" class=${style(column)}>${column.title}</th>`;
    const isActive = column === active;
    const next = `${(isActive ? !descending : column.numeric) ? "-" : ""}${nameOf(column)}`;
    const direction = descending ? "descending" : "ascending";
    return html`<th scope="col" class=${style(column)} aria-sort=${isActive ? direction : null}>
      <button onClick=${() => setQuery({ sort: next, ...(presorted && { cursor: null }) })}>
        ${column.title}${isActive && html`<${Icon} name=${descending ? "down" : "up"} />`}
      </button>
    </th>`;
  }

  return html`<div class="panel scroll" role="group" aria-label=${label} tabindex="0">
    <table class="table">
      <thead><tr>${columns.map(heading)}</tr></thead>
      <tbody>
        ${(active?.sort && !presorted ? sorted(rows, active.sort, descending ? -1 : 1) : rows).slice(0, maxRows).map(
          (row) => html`<tr key=${rowKey(row)}>
            ${columns.map((column) => html`<td class=${style(column)}>${column.cell(row)}</td>`)}
          </tr>`,
        )}
      </tbody>
    </table>
  </div>`;
}
