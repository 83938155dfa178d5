// What each mode says and offers. The demo model knows these prompts.

const MODES = {
  chat: {
    hint: "A reply starts as a row of masks. Each pass of the model unmasks the positions that it is surest of, in any order.",
    placeholder: "Message (Shift+Enter for a new line)",
    examples: [
      "Tell a story about Mia the cat.",
      "List 4 animals.",
      "Draw 3 of the owl.",
      "Translate cat into Chinese.",
      "Count from 20 to 40.",
    ],
  },
  infill: {
    hint: "Write [[4]] for a gap of four tokens. The model reads both sides of every gap.",
    placeholder: "Text with gaps, such as: Dear [[4]], thanks for [[16]].",
    examples: ["Once there was a [[2]] named Mia. Mia saw a [[2]] in the [[1]]."],
  },
};
