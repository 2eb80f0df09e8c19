// Whatever a model or a user writes reaches the page through textContent or value, so it stays text.

const $ = (id) => document.getElementById(id);
const mode = () => document.querySelector("[name=mode]:checked").value;

let models = [];
let running = null; // the AbortController of the answers under way
let turns = []; // each is { question, answers: { model: { text, note } } }
let offers = {}; // continuations of the story that wait to be chosen, by model

function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function shownModels() {
  const chosen = models.find((model) => model.id === $("model").value);
  if (!chosen) return [];
  return $("compare").checked && chosen.parent ? [chosen.parent, chosen.id] : [chosen.id];
}

async function call(path, body) {
  const headers = { "Content-Type": "application/json" };
  if ($("key").value) headers.Authorization = `Bearer ${$("key").value}`;
  const options = body ? { method: "POST", body: JSON.stringify(body), signal: running.signal } : {};
  const response = await fetch(path, { headers, ...options });
  $("key-form").hidden = response.status !== 401;
  if (response.status === 401) throw new Error($("key").value ? "That is not the server's key." : "");
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const lines = (pending + chunk.value).split("\n\n");
    pending = lines.pop();
    for (const line of lines) if (line !== "data: [DONE]") yield JSON.parse(line.slice("data: ".length));
  }
}

async function write(path, body, answer, onText) {
  const samplers = [...new FormData($("samplers"))].filter(([, value]) => value !== "");
  const settings = Object.fromEntries(samplers.map(([name, value]) => [name, Number(value)]));
  const started = performance.now();
  let cut = false;
  const response = await call(path, { ...body, ...settings, stream: true, stream_options: { include_usage: true } });
  for await (const event of events(response)) {
    if (event.error) throw new Error(event.error.message);
    for (const choice of event.choices) {
      const text = choice.text ?? choice.delta.content ?? "";
      answer.text += text;
      cut = choice.finish_reason === "length";
      onText?.(text);
    }
    if (event.usage) {
      const seconds = ((performance.now() - started) / 1000).toFixed(1);
      answer.note = `${event.usage.completion_tokens} tokens in ${seconds} s${cut ? ", cut at the limit" : ""}`;
    }
    draw();
  }
}

async function chat() {
  const turn = { question: $("message").value, answers: {} };
  const system = $("system").value ? [{ role: "system", content: $("system").value }] : [];
  turns.push(turn);
  $("message").value = "";
  draw();
  try {
    await Promise.all(
      shownModels().map((model) => {
        const messages = turns.flatMap((earlier) => [
          { role: "user", content: earlier.question },
          ...(earlier === turn ? [] : [{ role: "assistant", content: answerOf(earlier, model).text }]),
        ]);
        turn.answers[model] = { text: "" };
        return write("v1/chat/completions", { model, messages: [...system, ...messages] }, turn.answers[model]);
      }),
    );
  } finally {
    if (!Object.values(turn.answers).some((answer) => answer.text || answer.note)) {
      turns = turns.filter((other) => other !== turn);
      $("message").value ||= turn.question;
    }
  }
}

// A model that joined the conversation late takes another's earlier answers for its own.
function answerOf(turn, model) {
  return turn.answers[model] ?? Object.values(turn.answers).at(-1) ?? { text: "" };
}

function extendStory(text) {
  $("story").value += text;
  $("story").scrollTop = $("story").scrollHeight;
}

function continueStory() {
  const shown = shownModels();
  offers = {};
  return Promise.all(
    shown.map((model) => {
      const answer = { text: "" };
      if (shown.length > 1) offers[model] = answer;
      return write("v1/completions", { model, prompt: $("story").value }, answer, shown.length > 1 ? null : extendStory);
    }),
  );
}

function paneItems(model) {
  const shown = (answer) => [["turn assistant", answer.text], ["note", answer.note ?? ""]];
  if (mode() === "story") return shown(offers[model]);
  return turns.flatMap((turn) => [["turn user", turn.question], ...shown(answerOf(turn, model))]);
}

// Elements that have not changed are left alone, so that text can be selected while an answer grows.
function drawPane(pane, model) {
  const items = [["", model], ...paneItems(model)];
  items.forEach(([className, text], index) => {
    const child = pane.children[index] ?? pane.appendChild(element(index ? "div" : "h2", className));
    child.className = className;
    if (child.textContent !== text) child.textContent = text;
  });
  while (pane.children.length > items.length) pane.lastChild.remove();
  if (mode() === "story" && !running) {
    pane.appendChild(element("button", "", "Keep this")).onclick = () => {
      extendStory(offers[model].text);
      offers = {};
      draw();
    };
  }
}

function draw() {
  const story = mode() === "story";
  const scroller = $("scroller");
  const following = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  const shown = story ? Object.keys(offers) : shownModels();
  if ($("panes").dataset.of !== JSON.stringify([story, shown])) {
    $("panes").dataset.of = JSON.stringify([story, shown]);
    $("panes").replaceChildren(...shown.map(() => element("section", "pane")));
  }
  shown.forEach((model, index) => drawPane($("panes").children[index], model));
  $("story").hidden = !story;
  $("story").readOnly = Boolean(running);
  $("message").hidden = $("system-label").hidden = story;
  $("compare-label").hidden = !models.find((model) => model.id === $("model").value)?.parent;
  $("send").textContent = story ? "Continue" : "Send";
  $("send").hidden = Boolean(running);
  $("stop").hidden = !running;
  if (following) scroller.scrollTop = scroller.scrollHeight;
}

async function attempt(action) {
  $("error").hidden = true;
  try {
    await action();
  } catch (error) {
    $("error").textContent = error.message;
    $("error").hidden = error.name === "AbortError" || !error.message;
  }
}

async function connect() {
  models = (await (await call("v1/models")).json()).data;
  $("model").replaceChildren(...models.map((model) => new Option(model.id, model.id)));
  if (!models[0].chat) document.querySelector("[value=story]").checked = true;
  draw();
}

$("composer").onsubmit = async (event) => {
  event.preventDefault();
  if (running || !models.length || !$("samplers").reportValidity()) return;
  if (mode() === "chat" && !$("message").value.trim()) return;
  running = new AbortController();
  draw();
  await attempt(mode() === "chat" ? chat : continueStory);
  running.abort(); // if one of two answers failed, the other ends too
  running = null;
  draw();
};
$("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("composer").requestSubmit();
};
$("key-form").onsubmit = (event) => {
  event.preventDefault();
  attempt(connect);
};
$("stop").onclick = () => running?.abort();
$("clear").onclick = () => {
  if (mode() === "story" && $("story").value && !confirm("Throw the story away?")) return;
  running?.abort();
  if (mode() === "story") [$("story").value, offers] = ["", {}];
  else turns = [];
  draw();
};
document.querySelector("header").onchange = draw;
attempt(connect);
