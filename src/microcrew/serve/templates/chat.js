// The chat page. A turn is one request and what came of it. The tab keeps its turns, so a reload goes on with them.

const $ = (id) => document.getElementById(id);
const copyOf = (id) => $(id).content.firstElementChild.cloneNode(true);
const pause = (seconds) => new Promise((resolve) => setTimeout(resolve, seconds * 1000));
const newId = () => crypto.getRandomValues(new BigUint64Array(2)).join("-"); // randomUUID needs HTTPS
const wasCutShort = (turn) => ["failed", "cancelled", "interrupted"].includes(turn?.end?.status);

const PLACE = `microcrew ${location.pathname}`;
let chat = { token: "", owner: null, session: newId(), turns: [] };
let isBusy = true;

// Keeping the conversation.

function save(turns = chat.turns) {
  try {
    sessionStorage.setItem(PLACE, JSON.stringify({ ...chat, turns }));
  } catch {
    if (turns.length) save(turns.slice(1)); // the tab's storage is full, so the oldest turn goes
  }
}

function startAfresh() {
  chat = { ...chat, session: newId(), turns: [] };
  save();
}

// Talking to the service.

class Refusal extends Error {}

/** The service's response. It is asked again while it is away, which the Idempotency-Key makes safe. */
async function ask(path, { body, key } = {}) {
  for (let wait = 0.5; ; wait = Math.min(wait * 2, 8)) {
    const headers = { "Content-Type": "application/json" };
    if (key) headers["Idempotency-Key"] = key;
    if (chat.token) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(chat.token))}`;
    const request = { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), cache: "no-store" };
    const response = await fetch(path, request).catch(() => null);
    if (response?.ok) {
      tell("");
      return response;
    }
    const problem = await response?.json().catch(() => null);
    const reason = problem?.error?.message;
    if (response?.status === 401) {
      await signIn();
    } else if (!response || [429, 502, 503, 504].includes(response.status)) {
      tell(reason ?? "The service can't be reached. Trying again…");
      await pause(wait);
    } else {
      throw new Refusal(reason ?? `The service answered ${response.status}.`);
    }
  }
}

const askForJson = async (path, options) => (await ask(path, options)).json();

/** Another token may be another person's, so the page starts over with it, and this never returns. */
function signIn() {
  tell(chat.token ? "That token was not accepted." : "This service needs a token, or you must sign in to its site.");
  $("compose").hidden = true;
  $("sign-in").hidden = false;
  $("token").focus();
  return new Promise(() => {});
}

/** A run's events, until it ends or the connection breaks. */
async function* eventsOf(run) {
  const response = await ask(`runs/${run}/events`);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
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

class TurnView {
  constructor(turn) {
    this.element = $("turns").appendChild(copyOf("turn"));
    this.element.querySelector(".said").textContent = turn.said;
    this.reply = this.element.querySelector(".reply");
    this.progress = this.element.querySelector(".progress");
    this.rows = new Map();
    for (const step of turn.steps) this.showStep(step);
    if (turn.end) this.showEnd(turn.end);
  }

  showStep({ name, status, note }) {
    if (!this.rows.has(name)) this.rows.set(name, this.progress.querySelector("ul").appendChild(copyOf("row")));
    const [badge, title, detail] = this.rows.get(name).children;
    badge.className = `badge ${status}`;
    [badge.textContent, title.textContent, detail.textContent] = [status, name, note];
    this.progress.querySelector("summary").textContent = this.rows.size === 1 ? "1 step" : `${this.rows.size} steps`;
    this.progress.hidden = false;
  }

  showDraft(text) {
    this.reply.className = "reply verbatim";
    this.reply.ariaBusy = true;
    this.reply.textContent = text;
  }

  showEnd({ html, refusal }) {
    this.progress.open = false;
    this.reply.className = refusal ? "reply notice failed" : "reply";
    this.reply.ariaBusy = false;
    if (refusal) this.reply.textContent = refusal;
    else this.reply.innerHTML = html;
    for (const link of this.reply.querySelectorAll("a")) link.target = "_blank";
  }
}

function showControls() {
  const last = chat.turns.at(-1);
  const question = last?.end?.question;
  $("hint").hidden = Boolean(last);
  $("approve").hidden = $("refuse").hidden = !question?.approval;
  $("again").hidden = !wasCutShort(last);
  $("stop").hidden = !(isBusy && last?.run);
  $("send").disabled = isBusy;
  $("message").placeholder = question?.approval ? "Or say why not" : question ? "Your answer" : "Message";
}

// Following a run.

/** Takes events, and shows one row for each node, however many rounds or items it has. */
function watcher(turn, view) {
  let steps, drafts, speakers;
  return (event) => {
    if (event.kind === "run_started") {
      const earlier = event.graph.members.flatMap((member) => member.after.map(([name]) => name));
      speakers = event.graph.members.map((member) => member.name).filter((name) => !earlier.includes(name));
      [steps, drafts] = [new Map(), new Map()];
    }
    if (!event.node) return;
    const step = steps.get(event.node) ?? { name: event.node, status: "running", note: "", active: 0 };
    steps.set(event.node, step);
    advance(step, event);
    if (["model_started", "retrying", "fell_back", "text_delta"].includes(event.kind)) {
      const place = JSON.stringify(event.path);
      drafts.set(place, event.kind === "text_delta" ? (drafts.get(place) ?? "") + event.text : "");
      const words = drafts.get(place).replace(/^\s*<think>.*?(<\/think>|$)/s, "").trim();
      if (event.path.length === 1 && event.node === speakers.find((name) => steps.get(name)?.active)) view.showDraft(words);
      else if (words) step.note = words.slice(-80);
    }
    turn.steps = [...steps.values()];
    view.showStep(step);
  };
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
      step.note = step.used = `used ${event.name}`;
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
  turn.run ??= (await askForJson(turn.path, turn)).run_id;
  save();
  showControls();
  while (true) {
    const watch = watcher(turn, view);
    let hasEnded = false;
    for await (const event of eventsOf(turn.run)) {
      watch(event);
      hasEnded = event.kind === "run_finished";
    }
    const end = hasEnded && (await askForJson(`page/replies/${turn.run}`));
    if (end && end.status !== "running") return end;
    await pause(1);
  }
}

async function carryOut(turn, view) {
  isBusy = true;
  showControls();
  try {
    turn.end = await endOf(turn, view);
  } catch (error) {
    if (!(error instanceof Refusal)) return tell(`The reply could not be read (${error.message}). Reload the page.`);
    turn.end = { refusal: error.message };
  }
  isBusy = false;
  save();
  view.showEnd(turn.end);
  showControls();
}

// What a person can do.

function begin(said, path, body) {
  const turn = { said, path, body, key: newId(), steps: [] };
  chat.turns.push(turn);
  save();
  carryOut(turn, new TurnView(turn));
  document.querySelector("main").scrollTop = 0; // which is the end of a reversed column
}

function say(said, answer = said) {
  const last = chat.turns.at(-1);
  if (last?.end.question) {
    begin(said, `runs/${last.run}/answers`, { answers: { [last.end.question.id]: answer } });
  } else if (wasCutShort(last) && chat.turns.find((turn) => turn.run === last.run).said === said) {
    begin(said, "runs", { run_id: last.run }); // so that what the run has done is not done again
  } else {
    begin(said, "runs", { inputs: said, session_id: chat.session });
  }
}

$("compose").onsubmit = (event) => {
  event.preventDefault();
  const said = $("message").value.trim();
  if (isBusy || !said) return;
  $("message").value = "";
  say(said);
};
$("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("compose").requestSubmit();
};
$("sign-in").onsubmit = (event) => {
  event.preventDefault();
  chat.token = $("token").value.trim();
  save();
  location.reload();
};
$("approve").onclick = () => say("Approved", true);
$("refuse").onclick = () => say("Refused", false);
$("again").onclick = () => begin("Try again", "runs", { run_id: chat.turns.at(-1).run });
$("stop").onclick = () => ask(`runs/${chat.turns.at(-1).run}/cancel`, { body: {} }).catch((error) => tell(error.message));
$("new").onclick = async () => {
  if (!$("stop").hidden) await $("stop").onclick();
  startAfresh();
  location.reload();
};

async function open() {
  chat = JSON.parse(sessionStorage.getItem(PLACE)) ?? chat;
  const owner = await askForJson("page/owner");
  if (owner !== chat.owner) {
    chat.owner = owner;
    startAfresh();
  }
  const views = chat.turns.map((turn) => new TurnView(turn));
  const last = chat.turns.at(-1);
  if (last && !last.end) return carryOut(last, views.at(-1));
  isBusy = false;
  showControls();
}

open().catch((error) => tell(error.message));
