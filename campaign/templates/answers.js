// Stores each annotator's answers in localStorage, and converts them to and from CSV.
const STORAGE_PREFIX = `pathal/${batch.id}/answers/`;
const answerStores = new Map(); // by storage key; the only copy if localStorage is unavailable

const getStorageKey = (annotator) => STORAGE_PREFIX + annotator.toLowerCase();
const isTie = (question) => Object.keys(question.votes).length > 0;

// Returns the cells of an answers file that identify what `question` asked.
function getQuestionCells(question) {
  const { slide, x, y, image_hash } = question;
  return { slide, x, y, image_hash, choices: batch.choices.join("|"), decision: isTie(question) ? "yes" : "" };
}

class AnswerStore {
  constructor(annotator) {
    // `given` maps a question index to { name, seconds, answeredAt }. These names are a stored format.
    this.state = { annotator, given: {}, saved: true };
  }

  get annotator() {
    return this.state.annotator;
  }

  get answerCount() {
    return Object.keys(this.state.given).length;
  }

  get isSaved() {
    return this.state.saved || !this.answerCount;
  }

  get fileName() {
    const slugify = (text) => text.replace(/[^\p{L}\p{N}]+/gu, "-");
    return `answers-${slugify(batch.title.toLowerCase())}-${batch.id.slice(0, 4)}-${slugify(this.annotator)}.csv`;
  }

  updateState(changes) {
    Object.assign(this.state, changes);
    accessStorage(() => localStorage.setItem(getStorageKey(this.annotator), JSON.stringify(this.state)));
  }

  getAnswer(index) {
    return this.state.given[index]?.name;
  }

  setAnswer(index, name, seconds) {
    const previous = this.state.given[index];
    // A correction must be later than the answer that it replaces, even if the clock was set back.
    const time = Math.max(Date.now(), (Date.parse(previous?.answeredAt) || 0) + 1);
    this.state.given[index] = {
      name,
      seconds: Math.round(((previous?.seconds ?? 0) + seconds) * 10) / 10,
      answeredAt: new Date(time).toISOString(),
    };
    this.updateState({ saved: false });
  }

  // Moves the answers to `annotator`. Throws if that name already has other answers.
  renameAnnotator(annotator) {
    const other = answerStores.get(getStorageKey(annotator));
    if (other !== this && other?.answerCount) {
      throw new Error(`${other.annotator} already has answers on this page. Enter a different name.`);
    }
    if (annotator === this.annotator) return;
    const previousKey = getStorageKey(this.annotator);
    answerStores.delete(previousKey);
    accessStorage(() => localStorage.removeItem(previousKey));
    answerStores.set(getStorageKey(annotator), this);
    this.updateState({ annotator, saved: false });
  }

  // Returns the question count if every question is answered.
  findFirstUnansweredIndex() {
    let index = 0;
    while (index in this.state.given) index++;
    return index;
  }

  computeMedianSeconds() {
    const seconds = Object.values(this.state.given).map((answer) => answer.seconds);
    return seconds.sort((a, b) => a - b)[Math.floor(seconds.length / 2)];
  }

  formatCsv() {
    const columns = ["slide", "x", "y", "class", "annotator", "seconds", "answered_at", "image_hash", "choices", "decision"];
    const rows = Object.entries(this.state.given).map(([index, { name, seconds, answeredAt = "" }]) => {
      const cells = { class: name, annotator: this.annotator, seconds, answered_at: answeredAt, ...getQuestionCells(questions[index]) };
      return columns.map((column) => cells[column]);
    });
    return [columns, ...rows].map((row) => row.map(escapeCsvField).join(",") + "\n").join("");
  }
}

function getAnswerStore(annotator) {
  const key = getStorageKey(annotator);
  if (!answerStores.has(key)) answerStores.set(key, new AnswerStore(annotator));
  return answerStores.get(key);
}

// Reads every annotator's state from storage, which another tab may have updated.
function loadAnswerStores() {
  accessStorage(() => {
    for (const key of Object.keys(localStorage).filter((key) => key.startsWith(STORAGE_PREFIX))) {
      const store = getAnswerStore(key.slice(STORAGE_PREFIX.length));
      Object.assign(store.state, JSON.parse(localStorage.getItem(key)));
    }
  });
}

// Merges the answers file `text` into its annotator's store, which it returns. The later answer wins.
function importCsv(text) {
  const columns = Object.keys(getQuestionCells(questions[0]));
  const getKey = (cells) => JSON.stringify(columns.map((column) => String(cells[column])));
  const indices = new Map(questions.map((question, index) => [getKey(getQuestionCells(question)), index]));
  const rows = parseCsv(text);
  const isValid = (row) =>
    indices.has(getKey(row)) && [...batch.choices, batch.cannotTell].includes(row.class) && row.annotator === rows[0].annotator;
  if (!rows[0]?.annotator || !rows.every(isValid)) {
    throw new Error("This file was not saved by this page, or was edited since. Choose another file.");
  }
  const store = getAnswerStore(rows[0].annotator);
  for (const row of rows) {
    const index = indices.get(getKey(row));
    const stored = store.state.given[index];
    if (!stored || row.answered_at > (stored.answeredAt ?? "")) {
      store.state.given[index] = { name: row.class, seconds: Number(row.seconds) || 0, answeredAt: row.answered_at };
    }
  }
  store.updateState({});
  return store;
}

// Quotes `value`, and prefixes an apostrophe if a spreadsheet would evaluate it as a formula.
function escapeCsvField(value) {
  if (typeof value === "number") return value;
  const text = /^'*[=+\-@\t\r]/.test(value) ? `'${value}` : value;
  return /[",;\n\r]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

// Inverts `formatCsv`, and returns each row as an object keyed by column name.
function parseCsv(text) {
  const records = [[]];
  for (const [, quoted, plain, delimiter] of `${text.trim()}\n`.matchAll(/(?:"((?:[^"]|"")*)"|([^,\r\n]*))(,|\r?\n)/gy)) {
    records.at(-1).push((quoted?.replaceAll('""', '"') ?? plain).replace(/^'(?='*[=+\-@\t\r])/, ""));
    if (delimiter !== ",") records.push([]);
  }
  const [columns, ...rows] = records.slice(0, -1);
  return rows.map((row) => Object.fromEntries(columns.map((column, index) => [column, row[index]])));
}

function accessStorage(action) {
  try {
    action();
  } catch {
    getElement("no-storage").hidden = false;
  }
}
