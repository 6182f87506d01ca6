// What the server is, what time it is there, and who is looking.
import { apiUrl, refreshAll, request } from "./api.js";
import { minPollSeconds, repeat } from "./poll.js";
import { claimedUser } from "./preferences.js";
import { shared } from "./ui.js";

const POLL_SECONDS = 3;

export const session = shared(/** @type {import("api").Session | null} */ (null));
export const sessionError = shared(/** @type {import("./api.js").ApiError | undefined} */ (undefined));
/** When a replayed recording begins. Null for a live server. */
export const recordingStart = shared(/** @type {number | null} */ (null));
let receivedAt = 0;

/** @param {import("api").Session} answer */
async function accept(answer) {
  if (answer.mode !== "replay" || !answer.can_read) recordingStart.set(null);
  else if (!recordingStart.get() || answer.now !== session.get()?.now) {
    const usage = await request(apiUrl("usage", { since: "1h", limit: 1 })).catch(() => null);
    recordingStart.set(usage?.recorded_since ?? null);
  }
  receivedAt = performance.now();
  sessionError.set(undefined);
  minPollSeconds.set(answer.min_poll_seconds);
  session.set(answer);
}

/** The time by the server's clock, in Unix seconds. */
export function now() {
  const current = session.get();
  return (current?.now ?? 0) + (current?.mode === "replay" ? 0 : (performance.now() - receivedAt) / 1000);
}

export function startSession() {
  repeat(async () => {
    await request(apiUrl("session")).then(accept, sessionError.set);
    return POLL_SECONDS;
  });
}

/** @param {string} token */
export async function logIn(token) {
  await accept(await request(apiUrl("session"), { method: "POST", json: { token: token.trim() } }));
  refreshAll();
}

export async function logOut() {
  await request(apiUrl("session"), { method: "DELETE" });
  await accept(await request(apiUrl("session")));
}

/** The name of a user whom a proxy names and who is no admin. The server lets them silence only what is theirs. */
export function limitedUser() {
  const current = session.get();
  return current?.is_admin ? null : current?.user;
}

/** The user that a proxy names, or else the one that this browser was told. Empty if neither. */
export function useMe() {
  const claimed = claimedUser.use();
  return session.get()?.user ?? claimed;
}
