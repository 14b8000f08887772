//! A statement's tokens under each SQL mode, and a cursor over them.

use sqlparser::dialect::Dialect;
use sqlparser::tokenizer::{Token, Tokenizer, Whitespace};

use crate::table::TableName;

/// A token takes up to a hundred times the memory of its text. Past this, only the statement's kind is read.
const LONGEST_TOKENIZED: usize = 128 << 10;

/// MySQL's lexical rules. sqlparser's own MySQL dialect fixes one SQL mode, and knows no MariaDB comments.
#[derive(Debug, Clone, Copy)]
struct Mode {
    backslash_escapes: bool,
    ansi_quotes: bool,
    mariadb: bool,
}

impl Dialect for Mode {
    fn is_identifier_start(&self, ch: char) -> bool {
        ch.is_ascii_alphabetic() || matches!(ch, '_' | '$') || !ch.is_ascii()
    }

    fn is_identifier_part(&self, ch: char) -> bool {
        self.is_identifier_start(ch) || ch.is_ascii_digit()
    }

    fn is_delimited_identifier_start(&self, ch: char) -> bool {
        ch == '`' || (ch == '"' && self.ansi_quotes)
    }

    fn supports_string_literal_backslash_escape(&self) -> bool {
        self.backslash_escapes
    }

    fn supports_numeric_prefix(&self) -> bool {
        true
    }

    fn supports_literal_prefix_in_qualified_name(&self) -> bool {
        true
    }

    fn supports_hash_comment(&self) -> bool {
        true
    }

    fn requires_single_line_comment_whitespace(&self) -> bool {
        true
    }
}

impl Mode {
    /// The SQL modes that could read `text` differently. Without a backslash, "x" can always be read as a name.
    fn all_for(text: &str) -> impl Iterator<Item = Self> {
        let quoting = [(true, true), (true, false), (false, true)].into_iter();
        let servers = if text.contains("/*M!") { [true, false].as_slice() } else { &[false] };
        quoting.take(if text.contains('\\') { 3 } else { 1 }).flat_map(move |(backslash_escapes, ansi_quotes)| {
            servers.iter().map(move |&mariadb| Self { backslash_escapes, ansi_quotes, mariadb })
        })
    }

    /// Adds the tokens that the server would act on, up to the first error. True if there was none.
    fn tokenize(self, text: &str, tokens: &mut Vec<Token>) -> bool {
        let mut found = Vec::new();
        let is_whole = Tokenizer::new(&self, text).tokenize_with_location_into_buf(&mut found).is_ok();
        let mut follows_bare_word = false;
        for token in found.into_iter().map(|spanned| spanned.token) {
            let is_bare_word = bare_word(&token).is_some();
            match (token, tokens.last_mut()) {
                (Token::Whitespace(Whitespace::MultiLineComment(comment)), _) => {
                    // A server blanks the `!` of a version that it skipped before it logs the statement.
                    let marked = comment.strip_prefix('M').filter(|_| self.mariadb).unwrap_or(&comment);
                    if let Some(code) = marked.strip_prefix('!')
                        && !self.tokenize(code.trim_start_matches(|ch: char| ch.is_ascii_digit()), tokens)
                    {
                        return false;
                    }
                }
                (Token::Whitespace(_), _) => {}
                // The tokenizer cuts a name such as `db.1e5x` after what looks like an exponent.
                (Token::Word(rest), Some(Token::Word(start))) if follows_bare_word && is_bare_word => {
                    start.value.push_str(&rest.value);
                }
                (token, _) => tokens.push(token),
            }
            follows_bare_word = is_bare_word;
        }
        is_whole
    }
}

/// The ways in which the server may have read a statement.
pub struct Readings {
    pub each: Vec<Vec<Token>>,
    /// If not, only the first words can be trusted.
    pub are_whole: bool,
}

impl Readings {
    pub fn of(sql: &[u8]) -> Self {
        let head = &sql[..sql.len().min(LONGEST_TOKENIZED)];
        let text = String::from_utf8_lossy(head);
        let (mut whole, mut broken) = (Vec::new(), Vec::new());
        for mode in Mode::all_for(&text) {
            let mut tokens = Vec::new();
            if mode.tokenize(&text, &mut tokens) { whole.push(tokens) } else { broken.push(tokens) }
        }
        // In GBK, Big5 and Shift JIS, either of these may be the second half of a character.
        let may_split_a_character =
            || head.windows(2).any(|pair| !pair[0].is_ascii() && matches!(pair[1], b'\\' | b'`'));
        let is_misread = head.len() < sql.len() || (str::from_utf8(head).is_err() && may_split_a_character());
        if is_misread || whole.is_empty() {
            whole.append(&mut broken);
            return Self { each: whole, are_whole: false };
        }
        Self { each: whole, are_whole: true }
    }
}

fn bare_word(token: &Token) -> Option<&str> {
    match token {
        Token::Word(word) if word.quote_style.is_none() => Some(&word.value),
        _ => None,
    }
}

pub fn identifier(token: &Token) -> Option<&str> {
    match token {
        Token::Word(word) => Some(&word.value),
        Token::DoubleQuotedString(name) => Some(name),
        _ => None,
    }
}

/// Matches words by their text, because sqlparser has no keyword for many of MySQL's.
#[derive(Clone, Copy)]
pub struct Cursor<'a> {
    rest: &'a [Token],
    default_database: &'a str,
}

impl<'a> Cursor<'a> {
    pub fn new(tokens: &'a [Token], default_database: &'a str) -> Self {
        Self { rest: tokens, default_database }
    }

    pub fn is_done(&self) -> bool {
        self.rest.is_empty()
    }

    pub fn take(&mut self) -> Option<&'a Token> {
        self.rest.split_off_first()
    }

    pub fn eat_token(&mut self, token: &Token) -> bool {
        self.rest.first() == Some(token) && self.take().is_some()
    }

    /// Takes all the keywords of `phrase`, or nothing.
    pub fn eat(&mut self, phrase: &str) -> bool {
        let mut ahead = *self;
        let mut next_is =
            |keyword| ahead.take().and_then(bare_word).is_some_and(|word| word.eq_ignore_ascii_case(keyword));
        let is_there = phrase.split(' ').all(&mut next_is);
        if is_there {
            *self = ahead;
        }
        is_there
    }

    pub fn eat_any(&mut self, phrases: &[&str]) -> bool {
        phrases.iter().any(|phrase| self.eat(phrase))
    }

    /// Takes one token, or a whole group in parentheses.
    pub fn skip(&mut self) {
        let mut depth = 0_usize;
        while let Some(token) = self.take() {
            match token {
                Token::LParen => depth += 1,
                Token::RParen => depth = depth.saturating_sub(1),
                _ => {}
            }
            if depth == 0 {
                break;
            }
        }
    }

    /// Moves past the first of `phrases` that stands outside parentheses, or to the end.
    pub fn seek(&mut self, phrases: &[&str]) -> bool {
        while !self.is_done() {
            if self.eat_any(phrases) {
                return true;
            }
            self.skip();
        }
        false
    }

    /// Takes all up to the next comma outside parentheses, and the comma.
    pub fn clause(&mut self) -> Self {
        let start = self.rest;
        while self.rest.first().is_some_and(|token| *token != Token::Comma) {
            self.skip();
        }
        let clause = Self { rest: &start[..start.len() - self.rest.len()], ..*self };
        self.take();
        clause
    }

    /// Whether `phrase` stands anywhere ahead, even inside parentheses.
    pub fn holds(mut self, phrase: &str) -> bool {
        while !self.eat(phrase) {
            if self.take().is_none() {
                return false;
            }
        }
        true
    }

    /// None for a name in another charset than UTF-8, which cannot be compared.
    pub fn name(&mut self) -> Option<&'a str> {
        identifier(self.take()?).filter(|name| !name.contains(char::REPLACEMENT_CHARACTER))
    }

    /// Also takes the lock wait that MariaDB allows after a table's name.
    pub fn table(&mut self) -> Option<TableName> {
        let first = self.name()?;
        let (database, table) =
            if self.eat_token(&Token::Period) { (first, self.name()?) } else { (self.default_database, first) };
        if self.eat("WAIT") {
            self.take();
        }
        self.eat("NOWAIT");
        (!database.is_empty()).then(|| TableName::new(database, table))
    }
}
