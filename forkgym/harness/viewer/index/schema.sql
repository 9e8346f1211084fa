-- The index of one run. Ids are never used twice, so what remains of a removed tree in `trigrams`
-- matches no episode.

-- How far each file of trees has been read. A file that was replaced or cut is read again, as a
-- new `reading`, at whose end the trees that it did not meet are removed.
CREATE TABLE IF NOT EXISTS files (
    set_name TEXT PRIMARY KEY,
    reading INTEGER NOT NULL DEFAULT 0,
    bytes_read INTEGER NOT NULL DEFAULT 0,
    lines_read INTEGER NOT NULL DEFAULT 0,
    tail TEXT NOT NULL DEFAULT '',      -- a hash of the last bytes that were read
    signature TEXT NOT NULL DEFAULT ''  -- the file's inode, size and time, once it is read whole
);

CREATE TABLE IF NOT EXISTS damaged (set_name TEXT, line INTEGER, cause TEXT);

-- `samples` and the figures after it leave out forks. `reward` and `turns` also leave out errors.
CREATE TABLE IF NOT EXISTS trees (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    step INTEGER,
    place INTEGER,  -- orders the trees of a step or of an evaluation
    problem TEXT,
    key TEXT UNIQUE,
    set_name TEXT,
    reading INTEGER,
    start INTEGER,
    line_hash TEXT,
    task TEXT,
    task_order TEXT,
    env TEXT,  -- the member of a mix
    tags TEXT,
    tokens INTEGER,
    forks INTEGER,
    has_verdict INTEGER,
    samples INTEGER,
    solved INTEGER,
    errors INTEGER,
    truncated INTEGER,
    reward REAL,
    turns REAL
);
CREATE INDEX IF NOT EXISTS trees_by_hash ON trees (line_hash);
CREATE INDEX IF NOT EXISTS trees_by_problem ON trees (problem);
CREATE INDEX IF NOT EXISTS trees_by_step ON trees (step);
CREATE INDEX IF NOT EXISTS trees_by_verdict ON trees (has_verdict, env);

-- A tree's episodes have consecutive ids, depth first.
CREATE TABLE IF NOT EXISTS episodes (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    tree INTEGER REFERENCES trees ON DELETE CASCADE,
    profile INTEGER,
    reward REAL,
    turns INTEGER,
    tokens INTEGER,
    role TEXT,
    outcome TEXT,
    is_crash INTEGER,
    is_truncated INTEGER,
    last_turn TEXT,
    ending TEXT,
    reply TEXT
);
CREATE INDEX IF NOT EXISTS episodes_by_tree ON episodes (tree, profile);

-- A profile is a set of labels. Many episodes share one, so filters and counts work on profiles.
CREATE TABLE IF NOT EXISTS profiles (id INTEGER PRIMARY KEY, labels TEXT UNIQUE);
CREATE TABLE IF NOT EXISTS labels (
    kind TEXT,
    value TEXT,
    profile INTEGER,
    PRIMARY KEY (kind, value, profile)
) WITHOUT ROWID;

-- Text that a range of episodes shares. It stands apart so that a search reads only the ranges.
CREATE TABLE IF NOT EXISTS passages (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    tree INTEGER REFERENCES trees ON DELETE CASCADE,
    first_episode INTEGER,
    last_episode INTEGER
);
CREATE INDEX IF NOT EXISTS passages_by_tree ON passages (tree);
CREATE TABLE IF NOT EXISTS texts (
    passage INTEGER PRIMARY KEY REFERENCES passages ON DELETE CASCADE,
    packed BLOB
);

-- Trigrams find any part of a word, of code or of text without spaces, which an index of words
-- would miss in silence.
CREATE VIRTUAL TABLE IF NOT EXISTS trigrams USING fts5 (
    text, content = '', columnsize = 0, tokenize = 'trigram case_sensitive 1'
);
CREATE VIRTUAL TABLE IF NOT EXISTS known_trigrams USING fts5vocab (trigrams, 'instance');
CREATE TABLE IF NOT EXISTS searchable (last_passage INTEGER);
INSERT INTO searchable SELECT 0 WHERE NOT EXISTS (SELECT * FROM searchable);
