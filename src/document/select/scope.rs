//! A scope is the rows of one table that meet a condition, together with the documents that meet it.
//!
//! MySQL finds exactly those rows. The index finds those documents and may find more: what it cannot test, because a
//! field is left out, is not indexed or compares in another way, it takes to be true.

use std::sync::Arc;

use mysql_async::Value as Parameter;
use serde_json::{Value, json};

use super::{placeholder, time_value, timestamp_key};
use crate::document::mapping::field::Form;
use crate::document::mapping::{self, Found};
use crate::document::rule::filter::{self, Accepts, Class, Condition, Term, Written};
use crate::document::value::temporal::{Moment, parse_time};
use crate::document::{Column, Kind, Plan, Rule, Target};
use crate::fault::Fault;
use crate::table::quote_identifier;

/// Covers every time zone, and formats that keep only the day.
const DATE_MARGIN_MILLIS: i64 = 2 * 86_400_000;

/// A condition whose columns and constants fit a table.
pub struct Scope {
    condition: Condition<Written>,
    columns: Vec<usize>,
}

impl Scope {
    /// Fails for a condition that fits no table.
    pub fn check(text: &str) -> Result<(), Fault> {
        filter::parse(text).map(drop).map_err(unusable)
    }
}

fn unusable(problem: String) -> Fault {
    let remedy = "compare columns and constants with =, <>, <, >, IN, BETWEEN or IS NULL, joined by AND, OR and NOT";
    Fault::new(format!("the condition of --where is unusable: {problem}"), remedy)
}

impl Plan {
    pub fn scope(&self, text: &str) -> Result<Scope, Fault> {
        let (condition, mut columns) = (filter::parse(text).map_err(unusable)?, Vec::new());
        condition.bind(&self.layout, &mut columns).map_err(unusable)?;
        Ok(Scope { condition, columns })
    }

    /// A plan that reads only which documents rows have, whatever the rule's filter says of them.
    pub fn addresses_only(&self, scope: Option<&Scope>) -> Result<Arc<Plan>, Fault> {
        // A generated column decides in which time zone the statement runs.
        let generated =
            scope.iter().flat_map(|scope| &scope.columns).filter(|&&at| self.layout.columns[at].generated.is_some());
        let columns = self.key.iter().map(|part| &part.column).chain(generated);
        let include = Some(columns.map(|&at| self.layout.columns[at].name.clone()).collect());
        let rule =
            Rule { include, exclude: Vec::new(), searchable_json: Vec::new(), filter: None, ..self.rule.clone() };
        Plan::compile(self.layout.clone(), &rule, Target::default()).map(Arc::new)
    }

    /// The scope as SQL. Its constants are appended to `parameters`.
    pub(super) fn sql_of(&self, scope: &Scope, parameters: &mut Vec<Parameter>) -> String {
        self.sql(&scope.condition, parameters)
    }

    /// A query for at least the scope's documents, in an index with these mappings.
    pub fn query_for(&self, scope: &Scope, index: &str, mappings: &Value) -> Value {
        let translator = Translator { plan: self, index, mappings };
        translator.may_be(true, &scope.condition).unwrap_or_else(|| json!({ "match_all": {} }))
    }

    fn sql(&self, condition: &Condition<Written>, parameters: &mut Vec<Parameter>) -> String {
        let mut joined = |all: &[Condition<Written>], word: &str| {
            format!("({})", Vec::from_iter(all.iter().map(|one| self.sql(one, parameters))).join(word))
        };
        match condition {
            Condition::All(all) => joined(all, " AND "),
            Condition::Any(all) => joined(all, " OR "),
            Condition::Not(inner) => format!("(NOT {})", self.sql(inner, parameters)),
            Condition::Is(truth, inner) => format!("({} IS {truth})", self.sql(inner, parameters)),
            Condition::Test(Written::IsNull(name)) => format!("({} IS NULL)", quote_identifier(name)),
            Condition::Test(Written::Compare(name, accepts, term)) => {
                format!("({})", self.comparison(name, *accepts, term, parameters).unwrap_or_else(|| "NULL".into()))
            }
        }
    }

    /// None for a comparison with NULL.
    fn comparison(&self, name: &str, accepts: Accepts, term: &Term, parameters: &mut Vec<Parameter>) -> Option<String> {
        let column = &self.layout.columns[self.layout.find(name)?];
        let sign = match accepts {
            [false, true, false] => "=",
            [true, false, true] => "<>",
            [true, or_equal, _] => ["<", "<="][usize::from(or_equal)],
            [_, or_equal, _] => [">", ">="][usize::from(or_equal)],
        };
        let name = quote_identifier(&column.name);
        let (operand, parameter) = match (Class::of(column).ok()?, term) {
            (_, Term::Null) => return None,
            (_, Term::Column(other)) => return Some(format!("{name} {sign} {}", quote_identifier(other))),
            (_, Term::Text(text)) if self.reads_as_epoch(column) => {
                // The constant is in UTC, and this session is not.
                parameters.push(timestamp_key::parse(text)?);
                return Some(format!("UNIX_TIMESTAMP({name}) * 1000000 {sign} ?"));
            }
            (Class::Binary, Term::Hex(digits)) => {
                (placeholder(column), format!("{digits:0>0$}", digits.len().next_multiple_of(2)).into())
            }
            (class, Term::Number(text) | Term::Text(text) | Term::Hex(text)) => constant(class, column, text)?,
        };
        parameters.push(parameter);
        Some(format!("{name} {sign} {operand}"))
    }
}

/// A constant as a parameter that MySQL compares exactly, with the SQL that stands for it.
fn constant(class: Class, column: &Column, text: &str) -> Option<(String, Parameter)> {
    Some(match class {
        Class::Exact => match text.parse::<i64>() {
            Ok(number) => ("?".into(), number.into()),
            Err(_) => {
                let scale = text.split_once('.').map_or(0, |(_, fraction)| fraction.len().min(30));
                (format!("CAST(? AS DECIMAL(65, {scale}))"), text.into())
            }
        },
        Class::Float => ("?".into(), text.parse::<f64>().ok()?.into()),
        Class::Moment => {
            let mut written = Vec::new();
            Moment::parse(text)?.write(b' ', 6, &mut written);
            ("?".into(), written.into())
        }
        Class::Time => (placeholder(column), time_value(parse_time(text)?)),
        Class::Binary => (placeholder(column), hex::encode(text).into()),
        Class::Text { .. } if matches!(column.kind, Kind::Text(_)) => (placeholder(column), text.into()),
        Class::Text { .. } => ("?".into(), text.into()),
    })
}

/// Turns a condition into a query for one index. None stands for all documents.
struct Translator<'a> {
    plan: &'a Plan,
    index: &'a str,
    mappings: &'a Value,
}

impl Translator<'_> {
    /// The documents for which the condition can have this truth value.
    fn may_be(&self, truth: bool, condition: &Condition<Written>) -> Option<Value> {
        match (condition, truth) {
            (Condition::All(all), true) | (Condition::Any(all), false) => {
                let queries = Vec::from_iter(all.iter().filter_map(|one| self.may_be(truth, one)));
                (!queries.is_empty()).then(|| json!({ "bool": { "filter": queries } }))
            }
            (Condition::Any(all), true) | (Condition::All(all), false) => {
                all.iter().map(|one| self.may_be(truth, one)).collect::<Option<_>>().map(any_of)
            }
            (Condition::Not(inner), _) => self.may_be(!truth, inner),
            (Condition::Is(wanted, inner), true) => self.may_be(*wanted, inner),
            (Condition::Test(Written::IsNull(name)), true) => Some(lacks(self.field(name)?.1)),
            (Condition::Test(Written::Compare(name, accepts, Term::Number(text) | Term::Text(text))), _) => {
                self.compare(name, accepts.map(|accepted| accepted == truth), text)
            }
            _ => None,
        }
    }

    /// Bounds are inclusive, since the index may have rounded a value onto one.
    fn compare(&self, name: &str, [less, _, greater]: Accepts, text: &str) -> Option<Value> {
        let (column, field, form, mapped) = self.field(name).filter(|_| !(less && greater))?;
        let range = |least: Value, most: Value| {
            let bounds = [("gte", least, less), ("lte", most, greater)].into_iter().filter(|(.., is_open)| !is_open);
            json!({ "range": { field: serde_json::Map::from_iter(bounds.map(|(name, bound, _)| (name.into(), bound))) } })
        };
        match (Class::of(column).ok()?, mapping::type_of(mapped)) {
            (Class::Exact, "byte" | "short" | "integer" | "long") if column.kind.range().is_some() => {
                let number: i64 = text.parse().ok()?;
                Some(if less || greater {
                    range(number.into(), number.into())
                } else {
                    json!({ "term": { field: number } })
                })
            }
            (Class::Exact | Class::Float, "double") if !matches!(column.kind, Kind::Float) => {
                let number = text.parse().ok().filter(|number: &f64| number.is_finite())?;
                Some(range(number.next_down().into(), number.next_up().into()))
            }
            (Class::Moment, "date") if *form == Form::Plain => {
                let millis = Moment::parse(text)?.epoch_seconds(0)? * 1000;
                let mut query = range((millis - DATE_MARGIN_MILLIS).into(), (millis + DATE_MARGIN_MILLIS).into());
                query["range"][field]["format"] = "epoch_millis".into();
                // A date that does not exist is null in its document.
                Some(any_of(vec![query, lacks(field)]))
            }
            (Class::Text { ignores_case, .. }, _) if !less && !greater && !matches!(column.kind, Kind::Set(_)) => {
                let sub_field = mapped["fields"]
                    .as_object()
                    .into_iter()
                    .flatten()
                    .map(|(name, sub)| (format!("{field}.{name}"), sub));
                let is_keyword =
                    |(_, mapped): &(String, &Value)| mapping::type_of(mapped) == "keyword" && mapped["index"] != false;
                let (field, keyword) = [(field.to_owned(), mapped)].into_iter().chain(sub_field).find(is_keyword)?;
                let is_indexed = keyword["ignore_above"].as_u64().is_none_or(|most| text.len() as u64 <= most);
                // The index ignores the case of ASCII letters only.
                let folds = !ignores_case
                    || text
                        .chars()
                        .all(|letter| letter.is_ascii() || !(letter.is_lowercase() || letter.is_uppercase()));
                let term = json!({ "term": { field: { "value": text, "case_insensitive": ignores_case } } });
                (is_indexed && folds && !text.ends_with(' ')).then_some(term)
            }
            _ => None,
        }
    }

    /// None unless the column has a field that can be searched.
    fn field(&self, name: &str) -> Option<(&Column, &str, &Form, &Value)> {
        let at = self.plan.layout.find(name)?;
        let field = self.plan.fields_for(Some(self.index))[at].as_ref()?;
        let Found::Mapped(mapped) = mapping::find(self.mappings, &field.name) else { return None };
        let is_searchable = mapped["index"] != false && mapped["null_value"].is_null() && mapped["type"].is_string();
        is_searchable.then(|| (&self.plan.layout.columns[at], &*field.name, &field.form, mapped))
    }
}

fn lacks(field: &str) -> Value {
    json!({ "bool": { "must_not": { "exists": { "field": field } } } })
}

/// Numbers for one field become one clause, since a query can have only about a thousand.
fn any_of(queries: Vec<Value>) -> Value {
    let (mut numbers, mut clauses) = (std::collections::BTreeMap::<String, Vec<Value>>::new(), Vec::new());
    for query in queries {
        match query["term"].as_object().and_then(|term| term.iter().find(|(_, value)| value.is_number())) {
            Some((field, number)) => numbers.entry(field.clone()).or_default().push(number.clone()),
            None => clauses.push(query),
        }
    }
    clauses.extend(numbers.into_iter().map(|(field, numbers)| json!({ "terms": { field: numbers } })));
    json!({ "bool": { "should": clauses, "minimum_should_match": 1 } })
}
