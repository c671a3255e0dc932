// The chat page. A turn is one request and what came of it. The tab keeps an outline of its turns, and the service
// keeps their answers.

const $ = (id) => document.getElementById(id);
const copyOf = (id) => $(id).content.firstElementChild.cloneNode(true);
const pause = (seconds) => new Promise((resolve) => setTimeout(resolve, seconds * 1000));
const forever = () => new Promise(() => {});
const newId = () => crypto.getRandomValues(new BigUint64Array(2)).join("-"); // randomUUID needs HTTPS
const wasCutShort = (turn) => ["failed", "cancelled", "interrupted"].includes(turn?.end?.status);

const PLACE = `microcrew ${location.pathname}`;
const SILENCE = 12; // Seconds after which a connection is taken for dead. A stream says something every 5.
const READING = 1; // Seconds for which a new approval can't be answered, so that a double click never reaches it.
const MAX_ERRORS = 4; // Answers with the status 500 in a row, after which the person decides whether to try again.

let chat = { token: "", user: null, session: newId(), turns: [] };
let isBusy = true;
let attached = []; // Each has a name and a data URL.

// Keeping the conversation.

/** What may be large is left out: an answer is fetched again, and a request's body is needed only until it is taken. */
function save(withBodies = true) {
  const turns = chat.turns.map((turn) => ({
    ...turn,
    body: withBodies && !turn.run ? turn.body : undefined,
    end: turn.end?.status === "done" ? { status: "done" } : turn.end,
  }));
  try {
    sessionStorage.setItem(PLACE, JSON.stringify({ ...chat, turns }));
  } catch {
    if (withBodies) save(false);
  }
}

function reopen(changes) {
  chat = { ...chat, ...changes };
  save();
  $("turns").replaceChildren();
  location.reload();
  return forever();
}

const startAfresh = (changes) => reopen({ session: newId(), turns: [], ...changes });

// Talking to the service.

class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** The service's response. It is asked again while it is away or silent, which the Idempotency-Key makes safe. */
async function ask(path, { body, key, read = (response) => response.json() } = {}) {
  const text = JSON.stringify(body);
  for (let tries = 0, errors = 0; ; tries++) {
    const headers = { "Content-Type": "application/json" };
    if (key) headers["Idempotency-Key"] = key;
    if (chat.user) headers["Microcrew-User"] = chat.user;
    if (chat.token) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(chat.token))}`;
    const connection = new AbortController();
    const patience = SILENCE * (tries + 1) + (text?.length ?? 0) / 50_000;
    const timer = setTimeout(() => connection.abort(), patience * 1000);
    const request = { method: body ? "POST" : "GET", headers, body: text, cache: "no-store", signal: connection.signal };
    const response = await fetch(path, request).catch(() => null);
    const content = await (response?.ok ? read(response) : response?.json())?.catch(() => undefined);
    clearTimeout(timer);
    if (response?.ok && content !== undefined) {
      tell("");
      return content;
    }
    const status = response && !response.ok ? response.status : 503;
    if (status === 401) return signIn();
    if (status === 412) return startAfresh({ user: null });
    if (status === 500 ? ++errors > MAX_ERRORS : status < 500 && ![408, 429].includes(status)) {
      // What follows an error's first sentence is advice for a programmer.
      const cause = status < 500 && content?.error?.message.split(/(?<=\.)\s/)[0];
      throw new Refusal(cause || "Something went wrong in the service.", status);
    }
    tell("The service can't be reached. Trying again…");
    await pause(Math.min(0.5 * 2 ** tries, 8));
  }
}

/** Another token may be another person's, so the page starts over with it, and this never returns. */
function signIn() {
  tell(chat.token ? "That token was not accepted." : "This service needs a token, or you must sign in to its site.");
  for (const id of ["compose", "turns", "choices", "earlier"]) $(id).hidden = true;
  $("sign-in").hidden = false;
  $("token").focus();
  return forever();
}

/** A run's events, until it ends or the connection breaks or falls silent. */
async function* eventsOf(run) {
  const read = async (response) => response.body.pipeThrough(new TextDecoderStream()).getReader();
  const reader = await ask(`runs/${run}/events`, { read });
  let unfinished = "";
  while (true) {
    const timer = setTimeout(() => reader.cancel(), SILENCE * 1000);
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    clearTimeout(timer);
    if (done) return;
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    yield* lines.filter((line) => line.startsWith("data: ")).map((line) => JSON.parse(line.slice("data: ".length)));
  }
}

// Showing a turn. Only the service's own HTML, in which a model's text is escaped, is ever set as HTML.

function tell(trouble) {
  $("trouble").textContent = trouble;
  $("trouble").hidden = !trouble;
}

function fillRow(row, { name, status, note }) {
  const [badge, title, detail] = row.children;
  badge.className = `badge ${status}`;
  [badge.textContent, title.textContent, detail.textContent, detail.title] = [status, name, note, note];
  return row;
}

class TurnView {
  constructor(turn) {
    this.element = $("turns").appendChild(copyOf("turn"));
    this.element.querySelector(".said").textContent = turn.said;
    this.reply = this.element.querySelector(".reply");
    this.progress = this.element.querySelector(".progress");
    this.rows = new Map();
    for (const step of turn.steps) this.showStep(step);
    this.showCalls(turn.calls);
    if (turn.end) this.showEnd(turn.end);
  }

  showStep(step) {
    if (!this.rows.has(step.name)) this.rows.set(step.name, this.progress.querySelector("ul").appendChild(copyOf("row")));
    fillRow(this.rows.get(step.name), step);
    this.progress.querySelector("summary").textContent = this.rows.size === 1 ? "1 step" : `${this.rows.size} steps`;
    this.progress.hidden = false;
  }

  showCalls(calls) {
    this.element.querySelector(".calls").replaceChildren(...calls.map((call) => fillRow(copyOf("row"), call)));
  }

  /** The service turns Markdown into HTML. One request is under way at a time, for the latest text. */
  async showDraft(text) {
    this.draft = text;
    this.reply.ariaBusy = true;
    if (this.isRendering) return;
    this.isRendering = true;
    for (let shown; this.draft !== null && shown !== this.draft; await pause(0.15)) {
      shown = this.draft;
      const html = shown && (await ask("page/markdown", { body: { text: shown } }).catch(() => null));
      if (this.draft !== null && html !== null) this.showHtml(html);
    }
    this.isRendering = false;
  }

  showHtml(html) {
    this.reply.className = "reply";
    this.reply.innerHTML = html;
    for (const link of this.reply.querySelectorAll("a")) link.target = "_blank";
  }

  showEnd({ html = "", refusal }) {
    this.draft = null;
    this.progress.open = false;
    this.reply.ariaBusy = false;
    this.showHtml(html);
    if (refusal) Object.assign(this.reply, { className: "reply notice failed", textContent: refusal });
  }
}

function showControls() {
  const last = chat.turns.at(-1);
  const question = last?.end?.question;
  $("hint").hidden = Boolean(last);
  $("approve").hidden = $("refuse").hidden = !question?.approval;
  $("again").hidden = !(wasCutShort(last) || last?.end?.canResend);
  $("stop").hidden = !(isBusy && last?.run && !last.end);
  $("fields").hidden = $("attach").hidden = Boolean(question);
  for (const field of $("fields").querySelectorAll("textarea")) field.disabled = Boolean(question);
  for (const id of ["send", "approve", "refuse", "again"]) $(id).disabled = isBusy;
  $("message").placeholder = question?.approval ? "Or say why not" : question ? "Your answer" : "Message";
}

function showAttached() {
  const buttons = attached.map((file) => {
    const onclick = () => {
      attached = attached.filter((other) => other !== file);
      showAttached();
    };
    return Object.assign(document.createElement("button"), { type: "button", textContent: `✕ ${file.name}`, onclick });
  });
  $("attached").replaceChildren(...buttons);
}

function showStart({ fields, conversations }) {
  for (const [name, kind] of Object.entries(fields)) {
    const [label, field] = $("fields").appendChild(copyOf("field")).children;
    label.textContent = field.name = name;
    field.dataset.kind = kind;
    field.required = kind !== "optional";
    if (kind === "list") field.placeholder = "One on each line";
    else field.onkeydown = sendOnEnter;
    field.value = chat.fields?.[name] ?? "";
  }
  for (const { session, said } of conversations) {
    if (session !== chat.session) $("earlier").add(new Option(said, session));
  }
  $("earlier").hidden = $("earlier").length === 1;
  $("sign-out").hidden = !chat.token;
}

// Following a run.

/** Takes events, and shows one row for each node, however many rounds or items it has. */
function watcher(turn, view) {
  let steps, drafts, calls, finalNodes;
  const isContinued = chat.turns.find((other) => other.run === turn.run) !== turn;
  return (event) => {
    if (event.kind === "run_started") {
      const earlier = event.graph.members.flatMap((member) => member.after.map(([name]) => name));
      finalNodes = event.graph.members.map((member) => member.name).filter((name) => !earlier.includes(name));
      [steps, drafts, calls] = [new Map(), new Map(), new Map()];
    }
    if (["tool_started", "tool_finished", "asked", "run_finished"].includes(event.kind)) {
      trackCalls(calls, event);
      turn.calls = [...calls.values()].filter((call) => !call.waits && !(call.reused && isContinued));
      view.showCalls(turn.calls);
    }
    if (!event.node) return;
    const step = steps.get(event.node) ?? { name: event.node, status: "running", note: "", active: 0 };
    steps.set(event.node, step);
    advance(step, event);
    if (["model_started", "retrying", "fell_back", "text_delta"].includes(event.kind)) {
      const place = JSON.stringify(event.path);
      drafts.set(place, event.kind === "text_delta" ? (drafts.get(place) ?? "") + event.text : "");
      const words = drafts.get(place).replace(/^\s*<think>.*?(<\/think>|$)/s, "").trim();
      if (event.path.length === 1 && event.node === finalNodes.find((name) => steps.get(name)?.active)) view.showDraft(words);
      else if (words) step.note = words.slice(-80);
    }
    turn.steps = [...steps.values()];
    view.showStep(step);
  };
}

/** What was really done, which the person must know above all when a run is stopped. */
function trackCalls(calls, event) {
  const place = JSON.stringify([event.path, event.call_id]);
  const unfinished = [...calls.values()].filter((call) => call.status === "running");
  if (event.kind === "tool_started") {
    calls.set(place, { name: event.name, status: "running", note: JSON.stringify(event.arguments).slice(0, 300) });
  } else if (event.kind === "tool_finished" && calls.has(place)) {
    const call = Object.assign(calls.get(place), { status: outcomeOf(event), reused: event.reused, waits: false });
    calls.delete(place); // A model may use the id again in its next round.
    calls.set(Symbol(), call);
  } else if (event.kind === "asked") {
    for (const call of unfinished) call.waits ||= call.name === event.question.tool;
  } else if (event.kind === "run_finished") {
    for (const call of unfinished) {
      call.waits ||= event.status === "paused";
      Object.assign(call, { status: "unknown", note: `It may have taken effect. ${call.note}` });
    }
  }
}

function outcomeOf({ failed, result }) {
  if (!failed) return "done";
  if (result.startsWith("The user refused")) return "refused";
  return result.includes("may have taken effect") ? "unknown" : "failed";
}

function advance(step, event) {
  switch (event.kind) {
    case "node_started":
      step.active += 1;
      step.status = "running";
      break;
    case "node_finished":
      if (event.status !== "skipped") step.active -= 1;
      if (step.active > 0) break;
      step.status = event.status;
      if (!step.items) step.note = step.used ?? "";
      break;
    case "tool_started":
      step.note = `using ${event.name}`;
      break;
    case "tool_finished":
      step.note = step.used = event.failed ? `${event.name}: ${outcomeOf(event)}` : `used ${event.name}`;
      break;
    case "map_started":
      [step.items, step.ended, step.note] = [event.items, 0, `0 of ${event.items}`];
      break;
    case "item_finished":
      step.ended += 1;
      step.note = `${step.ended} of ${step.items}`;
      break;
    case "round_finished":
      step.note = step.used = `round ${event.round}`;
      break;
    case "notice":
      step.note = event.text;
      break;
    case "waiting":
    case "retrying":
      step.note = `waiting ${Math.ceil(event.seconds)} s for the model`;
  }
}

async function endOf(turn, view) {
  turn.run ??= (await ask(turn.path, turn)).run_id;
  save();
  showControls();
  while (true) {
    const watch = watcher(turn, view);
    let hasEnded = false;
    for await (const event of eventsOf(turn.run)) {
      watch(event);
      hasEnded = event.kind === "run_finished";
    }
    const end = hasEnded && (await ask(`page/replies/${turn.run}`));
    if (end && end.status !== "running") return end;
    await pause(1);
  }
}

async function complete(turn, view) {
  [isBusy, turn.end] = [true, null];
  showControls();
  try {
    turn.end = await endOf(turn, view);
  } catch (error) {
    if (!(error instanceof Refusal)) return tell(`The reply could not be read (${error.message}). Reload the page.`);
    tell("");
    turn.end = { refusal: error.message, canResend: error.status === 500 };
  }
  save();
  view.showEnd(turn.end);
  showControls();
  if (turn.end.refusal && turn.answers && !turn.end.canResend) {
    // The run may have another question by now, or still the same one.
    return begin({ said: "", run: turn.answers });
  }
  if (turn.end.question?.approval) await pause(READING);
  isBusy = false;
  showControls();
}

// What a person can do.

let lastView;

function begin(request) {
  const turn = { ...request, key: newId(), steps: [], calls: [] };
  chat.turns.push(turn);
  save();
  lastView = new TurnView(turn);
  document.querySelector("main").scrollTop = 0; // which is the end of a reversed column
  return complete(turn, lastView);
}

function answer(said, value) {
  const { run, end } = chat.turns.at(-1);
  begin({ said, answers: run, path: `runs/${run}/answers`, body: { answers: { [end.question.id]: value } } });
}

function say(text) {
  const fields = [...$("fields").querySelectorAll("textarea")].filter((field) => field.value.trim());
  const lines = [...fields.map((field) => `${field.name}: ${field.value}`), text, ...attached.map((file) => file.name)];
  const said = lines.filter(Boolean).join("\n");
  const last = chat.turns.at(-1);
  if (!said) return;
  if (wasCutShort(last) && !attached.length && chat.turns.find((turn) => turn.run === last.run).said === said) {
    return begin({ said, path: "runs", body: { run_id: last.run } }); // so that what the run has done is not done again
  }
  const valueOf = ({ value, dataset }) => (dataset.kind === "list" ? value.split("\n").filter(Boolean) : value);
  const inputs = Object.fromEntries(fields.map((field) => [field.name, valueOf(field)]));
  const files = attached.map(({ name, url }) => ({ $attachment: url, name }));
  if (text || files.length) inputs.message = files.length ? [text, ...files].filter(Boolean) : text;
  chat.fields = Object.fromEntries(fields.map((field) => [field.name, field.value]));
  attached = [];
  showAttached();
  begin({ said, path: "runs", body: { inputs, session_id: chat.session } });
}

function sendOnEnter(event) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("compose").requestSubmit();
}

$("message").onkeydown = sendOnEnter;
$("compose").onsubmit = (event) => {
  event.preventDefault();
  const text = $("message").value.trim();
  if (isBusy) return;
  $("message").value = "";
  if (!chat.turns.at(-1)?.end.question) say(text);
  else if (text) answer(text, text);
};
$("attach").onclick = () => $("files").click();
$("files").onchange = () => {
  for (const file of $("files").files) {
    const reader = new FileReader();
    reader.onload = () => {
      attached.push({ name: file.name, url: reader.result });
      showAttached();
    };
    reader.readAsDataURL(file);
  }
  $("files").value = "";
};
$("sign-in").onsubmit = (event) => {
  event.preventDefault();
  reopen({ token: $("token").value.trim() });
};
$("sign-out").onclick = () => startAfresh({ token: "", user: null, fields: {} });
// `detail` counts the clicks of a double click.
$("approve").onclick = (event) => event.detail > 1 || answer("Approved", true);
$("refuse").onclick = (event) => event.detail > 1 || answer("Refused", false);
$("again").onclick = () => {
  const last = chat.turns.at(-1);
  if (last.end.canResend) complete(last, lastView);
  else begin({ said: "Try again", path: "runs", body: { run_id: last.run } });
};
$("stop").onclick = () => ask(`runs/${chat.turns.at(-1).run}/cancel`, { body: {} }).catch((error) => tell(error.message));
$("earlier").onchange = () => reopen({ session: $("earlier").value, turns: [] });
$("new").onclick = async () => {
  if (!$("stop").hidden) await $("stop").onclick();
  startAfresh();
};
// Someone else may have signed in on another tab, which any request finds out.
window.onfocus = () => chat.user && $("sign-in").hidden && ask("page/start").catch(() => null);

async function open() {
  chat = { ...chat, ...JSON.parse(sessionStorage.getItem(PLACE)) };
  const start = await ask("page/start");
  if (!chat.user) chat = { ...chat, user: start.user, turns: [], fields: {} };
  save();
  showStart(start);
  // A request that was too large for the tab may have reached the service all the same.
  if (!chat.turns.length || chat.turns.some((turn) => !(turn.run || turn.body || turn.end))) {
    const turns = await ask(`page/turns?session=${encodeURIComponent(chat.session)}`);
    chat.turns = turns.map((turn) => ({ ...turn, steps: [], calls: [] }));
  }
  for (const turn of chat.turns) {
    const gone = () => ({ refusal: "The service no longer keeps this answer." });
    const end = turn.end?.status === "done" ? await ask(`page/replies/${turn.run}`).catch(gone) : turn.end;
    lastView = new TurnView({ ...turn, end });
    if (!end && turn === chat.turns.at(-1)) return complete(turn, lastView);
    if (!end) lastView.showEnd((turn.end = await endOf(turn, lastView).catch(gone)));
  }
  isBusy = false;
  showControls();
}

open().catch((error) => tell(error.message));
