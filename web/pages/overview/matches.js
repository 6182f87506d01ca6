// The users and jobs that a search finds, as a short way to their pages.
import { apiUrl } from "../../lib/api.js";
import { jobKind, jobName } from "../../lib/findings.js";
import { links } from "../../lib/links.js";
import { usePoll } from "../../lib/poll.js";
import { html } from "../../lib/ui.js";

const MAX_JOBS = 6;

/** @param {{search: string}} props */
export function Matches({ search }) {
  const words = search.trim();
  /** @type {import("../../lib/poll.js").Polled<import("api").JobList>} */
  const { data } = usePoll(words && apiUrl("jobs", { q: words, limit: MAX_JOBS }), 15);
  if (!data?.jobs.length) return null;
  const users = new Set(
    data.jobs.flatMap(({ user }) => (user?.toLowerCase().includes(words.toLowerCase()) ? user : [])),
  );

  return html`<nav class="actions" aria-label="Matching users and jobs">
    <span class="note">Go to</span>
    ${[...users].map((user) => html`<a class="button small" href=${links.user(user)}><span class="note">User</span>${user}</a>`)}
    ${data.jobs.map(
      ({ job }) => html`<a key=${job.id} class="button small" href=${links.job(job)} title=${job.id}>
        <span class="note">${jobKind(job)}</span><span class="clip">${jobName(job)}</span>
      </a>`,
    )}
  </nav>`;
}
