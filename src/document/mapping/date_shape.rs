//! Whether one alternative of a mapping's `format` would misread a date that is written in another.
//!
//! The index reads a value with the first alternative that parses it. So a date may be written in an alternative only
//! if each earlier one refuses it, or gives every digit the same meaning. This compares shapes alone: it ignores that
//! a month ends at 12, and so it errs on the side of "misreads".

use super::date_format::{DateFormat, Token, named_pattern};

/// The meaning of a digit or a sign: its letter in a Java pattern, or one of these.
const EPOCH_MILLIS: char = '1';
const EPOCH_SECONDS: char = '2';
const OTHER: char = '3';
const OFFSET: char = 'X';
const MAX_DIGITS: usize = 19;

/// One character of a written date.
#[derive(Clone, Copy, PartialEq)]
enum Written {
    Digit(char),
    Literal(char),
    Offset,
}

/// One step of a format, as the index parses it.
enum Step {
    Number {
        meaning: char,
        least: usize,
        most: usize,
    },
    Exactly(Written),
    /// The name of a month or a day, which we never write.
    Word,
    /// So many of the next steps may be left out together.
    Optional(usize),
}

/// Whether `alternative` would misread some date that is written in `format`.
pub fn misreads(alternative: &str, format: &DateFormat) -> bool {
    let number = |meaning, digits| vec![Written::Digit(meaning); digits];
    let text = match format {
        // Only another unit counts here. A pattern clashes at some lengths only: see `misread_lengths`.
        _ if format.is_epoch() && !alternative.starts_with("epoch_") => return false,
        DateFormat::EpochMillis(_) => number(EPOCH_MILLIS, 13),
        DateFormat::EpochSeconds(_) | DateFormat::EpochSecondsWithMillis => number(EPOCH_SECONDS, 10),
        DateFormat::Pattern(tokens) => tokens.iter().flat_map(written).collect(),
    };
    parses_wrongly(&steps(alternative), &text, false)
}

/// The lengths of whole numbers that a pattern such as `yyyyMMdd` would take for a date, as a set of bits.
pub fn misread_lengths(alternative: &str) -> u32 {
    let steps = if alternative.starts_with("epoch_") { Vec::new() } else { steps(alternative) };
    let is_misread = |&digits: &usize| parses_wrongly(&steps, &vec![Written::Digit(OTHER); digits], true);
    (1..=MAX_DIGITS).filter(is_misread).fold(0, |bits, digits| bits | 1 << digits)
}

fn written(token: &Token) -> Vec<Written> {
    match *token {
        Token::Literal(character) => vec![Written::Literal(character)],
        Token::Year => vec![Written::Digit('y'); 4],
        Token::Part(part) => vec![Written::Digit(b"MdHms"[usize::from(part - 2)].into()); 2],
        Token::Fraction(digits) => vec![Written::Digit('S'); digits.into()],
        Token::Offset { .. } => vec![Written::Offset],
    }
}

/// Whether the steps can take all of `text` with some digit in another meaning. `is_wrong` says that one already is.
fn parses_wrongly(steps: &[Step], text: &[Written], is_wrong: bool) -> bool {
    let Some((step, rest)) = steps.split_first() else { return text.is_empty() && is_wrong };
    match *step {
        Step::Word => false,
        Step::Exactly(wanted) => text.first() == Some(&wanted) && parses_wrongly(rest, &text[1..], is_wrong),
        Step::Optional(count) => parses_wrongly(rest, text, is_wrong) || parses_wrongly(&rest[count..], text, is_wrong),
        Step::Number { meaning, least, most } => {
            let digits = text.iter().take_while(|character| matches!(character, Written::Digit(_))).count();
            (least..=most.min(digits)).any(|length| {
                let differs = text[..length].iter().any(|&digit| digit != Written::Digit(meaning));
                parses_wrongly(rest, &text[length..], is_wrong || differs)
            })
        }
    }
}

fn steps(alternative: &str) -> Vec<Step> {
    if let Some(unit) = alternative.strip_prefix("epoch_") {
        let meaning = [("millis", EPOCH_MILLIS), ("second", EPOCH_SECONDS)].into_iter().find(|pair| pair.0 == unit);
        let number = || Step::Number { meaning: meaning.map_or(OTHER, |pair| pair.1), least: 1, most: MAX_DIGITS };
        return vec![number(), Step::Optional(2), Step::Exactly(Written::Literal('.')), number()];
    }
    let pattern = match alternative.trim_start_matches("strict_") {
        _ if DateFormat::takes_default(alternative) => "y[-M[-d['T'H[:m[:s[.n]]][X]]]]",
        "year" | "weekyear" => "y",
        "hour" => "H",
        "basic_ordinal_date" => "yyyyDDD",
        name => named_pattern(name),
    };
    let (mut steps, mut open_sections) = (Vec::new(), Vec::new());
    let literal = |character| Step::Exactly(Written::Literal(character));
    let mut characters = pattern.chars().peekable();
    while let Some(character) = characters.next() {
        match character {
            '\'' => steps.extend(characters.by_ref().take_while(|&next| next != '\'').map(literal)),
            '[' => {
                open_sections.push(steps.len());
                steps.push(Step::Optional(0));
            }
            ']' => open_sections.pop().into_iter().for_each(|at| steps[at] = Step::Optional(steps.len() - at - 1)),
            _ if character.is_ascii_alphabetic() => {
                let count = 1 + std::iter::from_fn(|| characters.next_if_eq(&character)).count();
                steps.push(field(character, count));
            }
            _ => steps.push(literal(character)),
        }
    }
    // The end of a pattern closes its sections.
    open_sections.into_iter().for_each(|at| steps[at] = Step::Optional(steps.len() - at - 1));
    steps
}

/// The step for a run of one letter.
fn field(letter: char, count: usize) -> Step {
    let meaning = match (letter, count) {
        (OFFSET | 'x' | 'Z' | 'z' | 'V' | 'O', _) => return Step::Exactly(Written::Offset),
        ('E' | 'a' | 'G', _) | ('M' | 'L', 3..) => return Step::Word,
        ('y' | 'u', 2) => OTHER,
        ('u', _) => 'y',
        ('n', _) => 'S',
        _ => letter,
    };
    Step::Number { meaning, least: count, most: if count == 1 && letter != 'S' { MAX_DIGITS } else { count } }
}
