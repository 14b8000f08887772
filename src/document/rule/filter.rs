//! A rule's `filter`: a SQL condition, evaluated on cells with SQL's three truth values.

use std::cmp::Ordering;

use compact_str::{CompactString, ToCompactString, format_compact};
use sqlparser::ast::{BinaryOperator, Expr, InTarget, UnaryOperator, Value};
use sqlparser::dialect::MySqlDialect;
use sqlparser::parser::Parser;
use sqlparser::tokenizer::Token;

use crate::document::value::cell::Cell;
use crate::document::value::decimal::Exact;
use crate::document::value::temporal::{Moment, parse_time};
use crate::document::value::text::utf8;
use crate::document::{Column, Kind, Layout};

/// A long chain of ORs is a tree as deep as it is long, so its length is bounded.
const MAX_TERMS: usize = 200;

pub enum Condition<T> {
    Test(T),
    Not(Box<Self>),
    All(Vec<Self>),
    Any(Vec<Self>),
    /// IS TRUE or IS FALSE, which are never unknown.
    Is(bool, Box<Self>),
}

/// A test as it was written.
pub enum Written {
    IsNull(String),
    Compare(String, Accepts, Term),
}

#[derive(Clone)]
pub enum Term {
    Null,
    Column(String),
    Number(String),
    Text(String),
    Hex(String),
}

/// Whether the test is true for less, for equal and for greater.
pub type Accepts = [bool; 3];
const EQUAL: Accepts = [false, true, false];
const UNEQUAL: Accepts = [true, false, true];
const AT_LEAST: Accepts = [false, true, true];
const AT_MOST: Accepts = [true, true, false];

pub fn parse(text: &str) -> Result<Condition<Written>, String> {
    let mut parser = Parser::new(&MySqlDialect {}).try_with_sql(text).map_err(|error| error.to_string())?;
    let expression = parser.parse_expr().map_err(|error| error.to_string())?;
    match parser.peek_token().token {
        Token::EOF => condition(&expression, 0),
        token => Err(format!("{token} follows the condition")),
    }
}

fn condition(expression: &Expr, depth: usize) -> Result<Condition<Written>, String> {
    if depth > MAX_TERMS {
        return Err(format!("it has more than {MAX_TERMS} terms"));
    }
    let inner = |expression| condition(expression, depth + 1);
    let not_if = |negated: bool, condition| if negated { Condition::Not(Box::new(condition)) } else { condition };
    let unsupported = || format!("{expression} is not supported");
    Ok(match expression {
        Expr::Nested(nested) => inner(nested)?,
        Expr::Identifier(_) => compare(term(expression)?, UNEQUAL, Term::Number("0".into()))?,
        Expr::UnaryOp { op: UnaryOperator::Not, expr } => not_if(true, inner(expr)?),
        Expr::IsNull(operand) | Expr::IsNotNull(operand) => {
            let Term::Column(column) = term(operand)? else { return Err(unsupported()) };
            not_if(matches!(expression, Expr::IsNotNull(_)), Condition::Test(Written::IsNull(column)))
        }
        Expr::IsTrue(operand) | Expr::IsNotTrue(operand) => {
            not_if(matches!(expression, Expr::IsNotTrue(_)), Condition::Is(true, Box::new(inner(operand)?)))
        }
        Expr::IsFalse(operand) | Expr::IsNotFalse(operand) => {
            not_if(matches!(expression, Expr::IsNotFalse(_)), Condition::Is(false, Box::new(inner(operand)?)))
        }
        Expr::In { expr, target: InTarget::List(list), negated, .. } => {
            let tests = list.iter().map(|item| compare(term(expr)?, EQUAL, term(item)?));
            not_if(*negated, Condition::Any(tests.collect::<Result<_, _>>()?))
        }
        Expr::Between { expr, negated, low, high } => {
            let ends = [compare(term(expr)?, AT_LEAST, term(low)?)?, compare(term(expr)?, AT_MOST, term(high)?)?];
            not_if(*negated, Condition::All(ends.into()))
        }
        Expr::BinaryOp { left, op: BinaryOperator::And, right } => Condition::All(vec![inner(left)?, inner(right)?]),
        Expr::BinaryOp { left, op: BinaryOperator::Or, right } => Condition::Any(vec![inner(left)?, inner(right)?]),
        Expr::BinaryOp { left, op, right } => {
            let accepts = match op {
                BinaryOperator::Eq => EQUAL,
                BinaryOperator::NotEq => UNEQUAL,
                BinaryOperator::Lt => [true, false, false],
                BinaryOperator::LtEq => AT_MOST,
                BinaryOperator::Gt => [false, false, true],
                BinaryOperator::GtEq => AT_LEAST,
                _ => return Err(unsupported()),
            };
            compare(term(left)?, accepts, term(right)?)?
        }
        _ => return Err(unsupported()),
    })
}

fn compare(left: Term, [less, equal, greater]: Accepts, right: Term) -> Result<Condition<Written>, String> {
    match (left, right) {
        (Term::Column(column), other) => Ok(Written::Compare(column, [less, equal, greater], other)),
        (other, Term::Column(column)) => Ok(Written::Compare(column, [greater, equal, less], other)),
        _ => Err("a comparison names no column".into()),
    }
    .map(Condition::Test)
}

fn term(expression: &Expr) -> Result<Term, String> {
    let term = match expression {
        Expr::Nested(nested) => Some(term(nested)?),
        Expr::Identifier(name) => Some(Term::Column(name.value.clone())),
        Expr::UnaryOp { op: UnaryOperator::Minus, expr } => match term(expr)? {
            Term::Number(digits) => Some(Term::Number(format!("-{digits}"))),
            _ => None,
        },
        Expr::Value(constant) => match &constant.value {
            Value::Null => Some(Term::Null),
            Value::Boolean(truth) => Some(Term::Number(u8::from(*truth).to_string())),
            Value::Number(digits, _) => Some(Term::Number(digits.clone())),
            Value::SingleQuotedString(text) | Value::DoubleQuotedString(text) => Some(Term::Text(text.clone())),
            Value::HexStringLiteral(digits) => Some(Term::Hex(digits.to_lowercase())),
            _ => None,
        },
        _ => None,
    };
    term.ok_or_else(|| format!("{expression} is neither a column nor a constant"))
}

/// How a column's values compare.
#[derive(Clone, Copy, PartialEq)]
pub enum Class {
    Exact,
    Float,
    Moment,
    Time,
    Binary,
    Text { ignores_case: bool, ignores_padding: bool },
}

impl Class {
    pub fn of(column: &Column) -> Result<Self, String> {
        let collation = column.collation.as_ref().map_or("_ci", |(_, collation)| collation);
        Ok(match &column.kind {
            kind if !kind.is_scalar() => return Err(format!("`{}` can be tested only with IS NULL", column.name)),
            Kind::Integer { .. } | Kind::Year | Kind::Bit { .. } | Kind::Decimal { .. } => Self::Exact,
            Kind::Float | Kind::Double => Self::Float,
            Kind::Date | Kind::DateTime { .. } | Kind::Timestamp { .. } => Self::Moment,
            Kind::Time { .. } => Self::Time,
            Kind::Binary { .. } => Self::Binary,
            _ => Self::Text {
                ignores_case: collation.ends_with("_ci"),
                ignores_padding: !["_0900_", "_nopad_", "binary"].iter().any(|mark| collation.contains(mark)),
            },
        })
    }

    fn constant(self, term: &Term) -> Option<Scalar> {
        Some(match (self, term) {
            (_, Term::Null) => Scalar::Null,
            (Self::Exact, Term::Number(text) | Term::Text(text)) => {
                Exact::parse(text)?;
                text.parse().map_or_else(|_| Scalar::Decimal(text.into()), Scalar::Whole)
            }
            (Self::Float, Term::Number(text) | Term::Text(text)) => Scalar::Float(text.parse().ok()?),
            (Self::Moment, Term::Text(text)) => Scalar::Moment(Moment::parse(text)?),
            (Self::Time, Term::Text(text)) => Scalar::Whole(parse_time(text)?.into()),
            (Self::Binary, Term::Hex(digits)) => {
                Scalar::Text(format_compact!("{digits:0>0$}", digits.len().next_multiple_of(2)))
            }
            (Self::Binary, Term::Text(text)) => Scalar::Text(hex::encode(text).into()),
            (Self::Text { .. }, Term::Text(text)) => self.text(text),
            _ => return None,
        })
    }

    fn text(self, text: &str) -> Scalar {
        match self {
            Self::Exact => Scalar::Decimal(text.into()),
            Self::Text { ignores_case, ignores_padding } => {
                let text = if ignores_padding { text.trim_end_matches(' ') } else { text };
                Scalar::Text(if ignores_case { CompactString::from_str_to_lowercase(text) } else { text.into() })
            }
            _ => Scalar::Text(text.into()),
        }
    }

    fn scalar(self, cell: Cell, kind: &Kind, scratch: &mut Vec<u8>) -> Option<Scalar> {
        Some(match cell {
            Cell::Null => Scalar::Null,
            Cell::Signed(number) | Cell::Time(number) => Scalar::Whole(number.into()),
            Cell::Unsigned(number) => Scalar::Whole(number.into()),
            Cell::Float(number) => Scalar::Float(number.into()),
            Cell::Double(number) => Scalar::Float(number),
            Cell::Moment(moment) => Scalar::Moment(moment),
            Cell::Text(_) | Cell::Stored(_) => {
                scratch.clear();
                cell.write_text(kind, None, scratch)?;
                self.text(&utf8(scratch))
            }
        })
    }
}

pub enum Scalar {
    Null,
    Whole(i128),
    Decimal(CompactString),
    Float(f64),
    Moment(Moment),
    Text(CompactString),
}

impl Scalar {
    fn compare(&self, other: &Self) -> Option<Ordering> {
        match (self, other) {
            (Self::Whole(a), Self::Whole(b)) => Some(a.cmp(b)),
            (Self::Decimal(a), Self::Decimal(b)) => Some(Exact::parse(a)?.compare(&Exact::parse(b)?)),
            (Self::Whole(a), Self::Decimal(_)) => Self::Decimal(a.to_compact_string()).compare(other),
            (Self::Decimal(_), Self::Whole(_)) => other.compare(self).map(Ordering::reverse),
            (Self::Float(a), Self::Float(b)) => a.partial_cmp(b),
            (Self::Moment(a), Self::Moment(b)) => Some(a.cmp(b)),
            (Self::Text(a), Self::Text(b)) => Some(a.cmp(b)),
            _ => None,
        }
    }
}

/// A test bound to a table's columns.
pub enum Test {
    IsNull(usize),
    Constant(usize, Class, Accepts, Scalar),
    Columns(usize, Class, Accepts, usize),
}

impl Condition<Written> {
    /// Binds the names, and adds the columns that the condition reads to `reads`.
    pub fn bind(&self, layout: &Layout, reads: &mut Vec<usize>) -> Result<Condition<Test>, String> {
        let mut each = |all: &[Self]| all.iter().map(|one| one.bind(layout, reads)).collect::<Result<_, _>>();
        Ok(match self {
            Self::All(all) => Condition::All(each(all)?),
            Self::Any(all) => Condition::Any(each(all)?),
            Self::Not(inner) => Condition::Not(Box::new(inner.bind(layout, reads)?)),
            Self::Is(truth, inner) => Condition::Is(*truth, Box::new(inner.bind(layout, reads)?)),
            Self::Test(test) => Condition::Test(test.bind(layout, reads)?),
        })
    }
}

impl Written {
    fn bind(&self, layout: &Layout, reads: &mut Vec<usize>) -> Result<Test, String> {
        let mut find = |name: &str| {
            let found = layout.find(name).inspect(|&ordinal| reads.push(ordinal));
            found.ok_or_else(|| format!("{} has no column `{name}`", layout.name))
        };
        let (name, accepts, term) = match self {
            Self::IsNull(name) => return Ok(Test::IsNull(find(name)?)),
            Self::Compare(name, accepts, term) => (name, *accepts, term),
        };
        let ordinal = find(name)?;
        let column = &layout.columns[ordinal];
        let class = Class::of(column)?;
        let mismatch = || format!("`{name}` is {}, and is compared with a value of another type", column.sql_type);
        if let Term::Column(other) = term {
            let other = find(other)?;
            let is_alike = Class::of(&layout.columns[other])? == class;
            return is_alike.then_some(Test::Columns(ordinal, class, accepts, other)).ok_or_else(mismatch);
        }
        Ok(Test::Constant(ordinal, class, accepts, class.constant(term).ok_or_else(mismatch)?))
    }
}

/// In this order AND is the least of its operands, and OR the greatest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Truth {
    False,
    Unknown,
    True,
}

impl From<bool> for Truth {
    fn from(truth: bool) -> Self {
        if truth { Self::True } else { Self::False }
    }
}

impl Condition<Test> {
    /// `None` if a cell that it needs cannot be read.
    pub fn evaluate<'a>(
        &self,
        columns: &[Column],
        cell: &impl Fn(usize) -> Option<Cell<'a>>,
        scratch: &mut Vec<u8>,
    ) -> Option<Truth> {
        let mut scalar = |at: usize, class: Class| class.scalar(cell(at)?, &columns[at].kind, scratch);
        let truth_of = |order: Option<Ordering>, accepts: &Accepts| {
            order.map_or(Truth::Unknown, |order| accepts[(order as i8 + 1) as usize].into())
        };
        Some(match self {
            Self::Test(Test::IsNull(at)) => matches!(cell(*at)?, Cell::Null).into(),
            Self::Test(Test::Constant(at, class, accepts, value)) => {
                truth_of(scalar(*at, *class)?.compare(value), accepts)
            }
            Self::Test(Test::Columns(at, class, accepts, other)) => {
                truth_of(scalar(*at, *class)?.compare(&scalar(*other, *class)?), accepts)
            }
            Self::Is(truth, inner) => (inner.evaluate(columns, cell, scratch)? == (*truth).into()).into(),
            Self::Not(inner) => match inner.evaluate(columns, cell, scratch)? {
                Truth::Unknown => Truth::Unknown,
                truth => (truth == Truth::False).into(),
            },
            Self::All(all) => {
                all.iter().try_fold(Truth::True, |sum, one| Some(sum.min(one.evaluate(columns, cell, scratch)?)))?
            }
            Self::Any(all) => {
                all.iter().try_fold(Truth::False, |sum, one| Some(sum.max(one.evaluate(columns, cell, scratch)?)))?
            }
        })
    }
}
