// Displays one screen at a time, and maps keyboard and pointer events to actions.
const SHORTCUT_KEYS = "123456789abcdefghijklmnopqrstuvwxyz";
const CANNOT_TELL_KEY = "0";
const DOUBLE_TAP_MS = 500; // the default double-click time of Windows and macOS
const WHEEL_STEP_MS = 300;
const MIN_ANSWERS_FOR_ESTIMATE = 10;
const CHOICE_HINTS = new Map([
  ["background", "glass, or any other tissue"],
  ["none of these", "glass, or any other tissue"],
  [batch.cannotTell, "gives no label"],
]);

const choices = [
  ...batch.choices.map((name, index) => ({ name, key: SHORTCUT_KEYS[index] })),
  { name: batch.cannotTell, key: CANNOT_TELL_KEY },
];

let answers = null;
let questionIndex = 0;
let screenId = "startup";
let screenTime = 0; // when the current screen or question appeared
let wheelTime = -Infinity;

// Measures the time spent on a question, excluding periods when the page is hidden.
const answerTimer = {
  accumulatedMs: 0,
  startTime: 0,
  resetTime() {
    this.accumulatedMs = 0;
    this.startTime = performance.now();
  },
  handleVisibilityChange() {
    if (document.hidden) this.accumulatedMs += performance.now() - this.startTime;
    this.startTime = performance.now();
  },
  get elapsedSeconds() {
    return (this.accumulatedMs + performance.now() - this.startTime) / 1000;
  },
};

function showScreen(id) {
  getElement(screenId).hidden = true;
  getElement(id).hidden = false;
  getElement("annotator").hidden = getElement("save").hidden = id === "welcome" || id === "download";
  document.activeElement.blur();
  screenId = id;
  screenTime = performance.now();
}

// The second tap or key press of a double tap arrives before the user has seen the new screen.
const isDoubleTap = () => performance.now() - screenTime < DOUBLE_TAP_MS;

// No annotator is preselected, because whoever opens the page may not be who last used it.
function showWelcome() {
  showScreen("welcome");
  const stores = [...answerStores.values()].filter((store) => store.answerCount);
  const buttons = stores.map((store) => {
    const button = document.createElement("button");
    const status = `${store.answerCount} answered${store.isSaved ? "" : ", not saved"}`;
    button.textContent = `Continue as ${store.annotator} (${status})`;
    addClickListener(button, () => startSession(store));
    return button;
  });
  getElement("annotators").replaceChildren(...buttons);
  getElement("start").textContent = stores.length ? "Start as another person" : "Start";
  getElement("rename").hidden = !answers?.answerCount;
  getElement("rename").textContent = `Correct “${answers?.annotator}” to this name, and keep the answers`;
  getElement("welcome-error").textContent = getElement("name").value = "";
  getElement("name").focus();
}

// Starts a session with the store that `getStore` returns, or shows the error that it throws.
function tryStartSession(getStore) {
  try {
    startSession(getStore());
  } catch (error) {
    getElement("welcome-error").textContent = error.message;
  }
}

function startSession(store) {
  answers = store;
  getElement("annotator").textContent = answers.annotator;
  goToFirstUnanswered();
}

function goToFirstUnanswered() {
  goToQuestion(answers.findFirstUnansweredIndex());
}

function goToQuestion(index) {
  if (index < 0 || index > answers.findFirstUnansweredIndex()) return;
  questionIndex = index;
  showProgress();
  if (questionIndex === questions.length) showSummary();
  else showQuestion(questions[questionIndex]);
}

function showProgress() {
  const questionNumber = Math.min(questionIndex + 1, questions.length);
  const remainingCount = questions.length - answers.answerCount;
  const canEstimate = remainingCount > 0 && answers.answerCount >= MIN_ANSWERS_FOR_ESTIMATE;
  const minutes = Math.max(1, Math.round((remainingCount * answers.computeMedianSeconds()) / 60));
  getElement("count").textContent = `${questionNumber} of ${questions.length}`;
  getElement("time-left").textContent = canEstimate ? `about ${minutes} min left` : "";
  getElement("progress").value = answers.answerCount / questions.length;
  getElement("save").disabled = !answers.answerCount;
  getElement("save").classList.toggle("unsaved", !answers.isSaved);
}

function showQuestion(question) {
  showScreen("question");
  showViews(question);
  const answer = answers.getAnswer(questionIndex);
  for (const { name, button } of choices) button.ariaPressed = answer === name;
  const votes = Object.entries(question.votes).map(([annotator, name]) => `${annotator}: ${name}`);
  getElement("votes").textContent = votes.join(" · ");
  getElement("previous-answer").textContent = questionIndex ? `Previous answer: ${answers.getAnswer(questionIndex - 1)}` : "";
  getElement("back").disabled = !questionIndex;
  getElement("forward").hidden = getElement("first-open").hidden = answer === undefined;
  getElement("first-open").firstChild.textContent = answers.answerCount < questions.length ? "First open question" : "Finish";
  answerTimer.resetTime();
}

function showSummary() {
  showScreen("finished");
  getElement("class-counts").replaceChildren();
  for (const { name } of choices) {
    const row = getElement("class-counts").insertRow();
    row.insertCell().textContent = name;
    row.insertCell().textContent = questions.filter((_, i) => answers.getAnswer(i) === name).length;
  }
  getElement("saved-note").textContent = answers.isSaved
    ? "Saved. The file belongs in the campaign's “answers” directory."
    : "Your answers are not saved yet.";
}

function submitAnswer(name) {
  if (isDoubleTap()) return;
  answers.setAnswer(questionIndex, name, answerTimer.elapsedSeconds);
  goToQuestion(questionIndex + 1);
}

function changeZoom(step) {
  showViews(questions[questionIndex], step);
}

// A page cannot detect whether a download succeeded, so only the user marks the answers as saved.
function downloadAnswers() {
  if (!answers.answerCount) return;
  const text = answers.formatCsv();
  const link = document.createElement("a");
  // Excel needs the byte order mark to decode the file as UTF-8.
  link.href = URL.createObjectURL(new Blob(["\ufeff", text], { type: "text/csv" }));
  link.download = getElement("file-name").textContent = answers.fileName;
  getElement("file-text").value = text;
  link.click();
  showScreen("download");
}

function confirmDownload() {
  if (isDoubleTap()) return;
  answers.updateState({ saved: true });
  goToQuestion(questionIndex);
}

// Returns the key's name, independent of Shift, Caps Lock, Num Lock and a non-Latin layout.
function getKeyName(event) {
  const digit = /^(?:Digit|Numpad)(\d)$/.exec(event.code)?.[1];
  const isNonLatin = /^[\p{L}\p{M}]$/u.test(event.key) && !/[a-z]/i.test(event.key);
  const letter = isNonLatin ? /^Key(.)$/.exec(event.code)?.[1] : undefined;
  return (digit ?? letter ?? event.key).toLowerCase();
}

function getKeyAction(event) {
  const key = getKeyName(event);
  if (event.altKey || screenId === "welcome" || screenId === "download") return null;
  if (event.ctrlKey || event.metaKey) return key === "s" ? downloadAnswers : null;
  if (key === "arrowleft" || key === "backspace") return () => goToQuestion(questionIndex - 1);
  if (key === "arrowright") return () => goToQuestion(questionIndex + 1);
  if ((key === "enter" || key === " ") && event.target !== document.body) return null; // activates a button
  if (event.repeat) return () => {}; // a held key would answer several questions
  if (key === "enter") return screenId === "finished" ? downloadAnswers : goToFirstUnanswered;
  if (screenId === "finished") return null;
  if (key === " ") return () => setMarkerHidden(true);
  if (key === "arrowup" || key === "+" || key === "=") return () => changeZoom(-1);
  if (key === "arrowdown" || key === "-") return () => changeZoom(1);
  const choice = choices.find((choice) => choice.key === key);
  return choice && (() => submitAnswer(choice.name));
}

function addClickListener(button, action) {
  button.addEventListener("click", (event) => {
    if (event.detail) button.blur(); // otherwise Enter would activate the focused button again
    action();
  });
}

for (const choice of choices) {
  const appendElement = (parent, tag) => parent.appendChild(document.createElement(tag));
  choice.button = appendElement(getElement("choices"), "button");
  if (choice.key) appendElement(choice.button, "kbd").append(choice.key);
  const label = appendElement(choice.button, "span");
  label.append(choice.name);
  if (CHOICE_HINTS.has(choice.name)) appendElement(label, "small").append(CHOICE_HINTS.get(choice.name));
  addClickListener(choice.button, () => submitAnswer(choice.name));
}
for (const [id, action] of Object.entries({
  "annotator": showWelcome,
  "load": () => getElement("answers-file").click(),
  "back": () => goToQuestion(questionIndex - 1),
  "final-back": () => goToQuestion(questionIndex - 1),
  "forward": () => goToQuestion(questionIndex + 1),
  "first-open": goToFirstUnanswered,
  "zoom-in": () => changeZoom(-1),
  "zoom-out": () => changeZoom(1),
  "save": downloadAnswers,
  "final-save": downloadAnswers,
  "confirm-download": confirmDownload,
  "cancel-download": () => goToQuestion(questionIndex),
})) {
  addClickListener(getElement(id), action);
}
getElement("name-form").addEventListener("submit", (event) => {
  event.preventDefault();
  tryStartSession(() => {
    const annotator = getElement("name").value.trim().replace(/\s+/g, " ").normalize();
    if (event.submitter?.id === "rename") answers.renameAnnotator(annotator);
    return getAnswerStore(annotator);
  });
});
getElement("name").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || getElement("rename").hidden) return;
  event.preventDefault(); // neither button is a safe default
  getElement("welcome-error").textContent = "Is this another person, or a correction? Choose one of the two buttons.";
});
getElement("answers-file").addEventListener("change", async ({ target }) => {
  const text = await target.files[0].text();
  target.value = ""; // so that the same file can be chosen again
  tryStartSession(() => importCsv(text));
});
getElement("views").addEventListener("wheel", (event) => {
  if (event.ctrlKey || performance.now() - wheelTime < WHEEL_STEP_MS) return;
  wheelTime = performance.now();
  changeZoom(Math.sign(event.deltaY));
});
addEventListener("keydown", (event) => {
  const action = getKeyAction(event);
  if (!action) return;
  event.preventDefault();
  action();
});
addEventListener("storage", ({ key, newValue }) => {
  const isCurrentAnnotator = answers && key === getStorageKey(answers.annotator);
  if (newValue === null) answerStores.delete(key); // another tab has corrected the name
  loadAnswerStores();
  if (!isCurrentAnnotator) return;
  if (newValue === null) answers = null;
  if (answers && screenId !== "welcome") goToFirstUnanswered();
  else showWelcome();
});
addEventListener("beforeunload", (event) => {
  if ([...answerStores.values()].some((store) => !store.isSaved)) event.preventDefault();
});
document.addEventListener("visibilitychange", () => answerTimer.handleVisibilityChange());

const [singular, plural] = isPatchBatch ? ["patch", "patches"] : ["point", "points"];
const verb = isTie(questions[0]) ? "decide" : "label";
getElement("prompt").textContent = isPatchBatch ? "What does this patch show?" : "What is at the centre of the cross?";
getElement("welcome-title").textContent = `${questions.length} ${questions.length === 1 ? singular : plural} to ${verb}`;
loadAnswerStores();
showWelcome();
