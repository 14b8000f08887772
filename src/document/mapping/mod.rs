//! The default mapping of each column type, and how well an existing mapping fits a column.

mod date_format;
mod date_shape;
pub mod field;

use serde_json::{Value, json};

use self::date_format::{DAY, DateFormat, SECOND};
use self::field::Form;
use crate::document::{Column, Kind};

/// Lucene takes terms of up to 32,766 bytes, and this many UTF-16 units never need more.
const IGNORE_ABOVE: u64 = 8191;
const MAX_TERM_BYTES: u64 = 32_766;

const RESERVED: &[&str] = &[
    "_data_stream_timestamp",
    "_doc_count",
    "_feature",
    "_field_names",
    "_id",
    "_ignored",
    "_ignored_source",
    "_index",
    "_index_mode",
    "_inference_fields",
    "_nested_path",
    "_primary_term",
    "_routing",
    "_seq_no",
    "_source",
    "_tier",
    "_ts_routing_hash",
    "_tsid",
    "_type",
    "_version",
];

/// Why the index cannot have a field of this name, if it cannot.
pub fn unusable_name(name: &str) -> Option<&'static str> {
    if name.split('.').next().is_some_and(|first| RESERVED.contains(&first)) {
        return Some("the index reserves that name");
    }
    name.split('.')
        .any(|part| part.trim().is_empty())
        .then_some("the index reads a name as a path, and a step is empty")
}

/// A mapping that takes every value of a type. All integers are 64 bits wide, so widening a column needs no reindex.
pub fn default_for(kind: &Kind, is_key: bool, unsigned_long: bool) -> Value {
    match kind {
        _ if kind.range().is_some_and(|(_, greatest)| greatest <= i64::MAX.into()) => json!({"type": "long"}),
        Kind::Integer { .. } | Kind::Bit { .. } if unsigned_long => json!({"type": "unsigned_long"}),
        Kind::Decimal { .. } => json!({"type": "double", "fields": {"exact": {"type": "keyword"}}}),
        Kind::Float => json!({"type": "float"}),
        Kind::Double => json!({"type": "double"}),
        Kind::Binary { .. } if !is_key => json!({"type": "binary"}),
        Kind::Date | Kind::DateTime { .. } | Kind::Timestamp { .. } => json!({"type": "date"}),
        Kind::Json | Kind::JsonText(_) | Kind::Spatial => json!({"type": "object", "enabled": false}),
        Kind::Vector => json!({"type": "float", "index": false, "doc_values": false}),
        _ => json!({"type": "keyword", "ignore_above": IGNORE_ABOVE}),
    }
}

pub fn searchable_json() -> Value {
    json!({"type": "object", "dynamic": true})
}

pub enum Found<'a> {
    Missing,
    Mapped(&'a Value),
    /// A step of a dotted name is a field that holds no objects.
    Blocked(&'a str),
}

/// Looks a field up in `mappings`, where a dotted name is a path through objects.
pub fn find<'a>(parent: &'a Value, name: &str) -> Found<'a> {
    let properties = &parent["properties"];
    if let Some(mapped) = properties.get(name) {
        return Found::Mapped(mapped);
    }
    let Some((step, rest)) = name.split_once('.').and_then(|(first, rest)| Some((properties.get(first)?, rest))) else {
        return Found::Missing;
    };
    match type_of(step) {
        "object" | "nested" if !is_disabled(step) => find(step, rest),
        "object" | "nested" | "flattened" | "flat_object" => {
            static TAKES_ANYTHING: std::sync::LazyLock<Value> = std::sync::LazyLock::new(|| json!({"enabled": false}));
            Found::Mapped(&TAKES_ANYTHING)
        }
        other => Found::Blocked(other),
    }
}

pub fn type_of(mapped: &Value) -> &str {
    mapped["type"].as_str().unwrap_or("object")
}

pub fn is_disabled(mapped: &Value) -> bool {
    mapped["enabled"] == false || mapped["enabled"] == "false"
}

/// The form in which to write a column, and a warning if the mapping refuses or changes some values.
pub struct Fit {
    pub form: Form,
    pub warning: Option<&'static str>,
}

fn fit(form: Form, warning: Option<&'static str>) -> Option<Fit> {
    Some(Fit { form, warning })
}

fn plain_unless(warns: bool, warning: &'static str) -> Option<Fit> {
    fit(Form::Plain, warns.then_some(warning))
}

fn with_warning(warning: &'static str) -> Option<Fit> {
    plain_unless(true, warning)
}

/// `None` if the mapping takes no value of the column.
pub fn fit_for(column: &Column, mapped: &Value) -> Option<Fit> {
    let kind = &column.kind;
    let is_free_text = matches!(kind, Kind::Text(_) | Kind::Enum(_) | Kind::Set(_) | Kind::Other);
    let unparsed = "refuses the values that it cannot parse";
    match type_of(mapped) {
        _ if is_disabled(mapped) => fit(Form::Plain, None),
        "alias" => None,
        "object" | "nested" | "flattened" | "flat_object" | "join" => match kind {
            Kind::Json | Kind::JsonText(_) => {
                with_warning("refuses values that are not objects, or whose members do not fit")
            }
            Kind::Spatial => with_warning("may refuse some shapes"),
            _ => None,
        },
        name @ ("keyword" | "text" | "wildcard" | "match_only_text" | "search_as_you_type" | "binary") => {
            let is_structured = kind.is_json() || matches!(kind, Kind::Spatial);
            // Text can triple on its way to UTF-8, and base64 adds a third.
            let bytes = match kind {
                Kind::Text(crate::document::Charset::Utf8) => column.max_bytes,
                Kind::Text(_) => column.max_bytes.saturating_mul(3),
                Kind::Binary { .. } => column.max_bytes.div_ceil(3) * 4,
                _ if is_structured => u64::MAX,
                _ => 0,
            };
            let is_guarded = mapped["ignore_above"].as_u64().is_some_and(|units| units <= MAX_TERM_BYTES / 3);
            let overflows = name == "keyword" && bytes > MAX_TERM_BYTES && !is_guarded;
            let form = if is_structured { Form::Quoted } else { Form::Plain };
            fit(form, overflows.then_some("refuses values over 32,766 bytes"))
        }
        "constant_keyword" => with_warning("refuses all values but one"),
        "boolean" if kind.range().is_some() => {
            fit(Form::Boolean, (kind.range() != Some((0, 1))).then_some("refuses values other than 0 and 1"))
        }
        "date" | "date_nanos" if kind.is_date() => fit_for_date(kind, mapped),
        "date" | "date_nanos" if kind.range().is_some() || matches!(kind, Kind::Decimal { .. }) => {
            with_warning(unparsed)
        }
        "date" | "date_nanos" if matches!(kind, Kind::Time { .. }) => {
            let format = mapped["format"].as_str().unwrap_or_default();
            let is_clock =
                |one: &str| ["HH", "hour", "time"].iter().any(|s| one.trim_start_matches("strict_").starts_with(s));
            format.split("||").any(is_clock).then(|| with_warning(unparsed))?
        }
        "long" | "unsigned_long" if kind.is_date() => in_date_format(kind, DateFormat::EpochMillis(0)),
        "byte" | "short" | "integer" | "long" | "unsigned_long" | "half_float" | "float" | "double"
        | "scaled_float"
            if !is_free_text && !kind.is_json() =>
        {
            fit_for_number(kind, mapped)
        }
        "ip" if matches!(kind, Kind::Inet4 | Kind::Inet6) => fit(Form::Plain, None),
        "geo_point" | "xy_point" if matches!(kind, Kind::Spatial) => {
            fit(Form::Point, Some("refuses shapes other than points, and points out of range"))
        }
        "geo_shape" | "shape" | "xy_shape" if matches!(kind, Kind::Spatial) => {
            with_warning("refuses shapes that are not valid")
        }
        "dense_vector" | "knn_vector" if matches!(kind, Kind::Vector) => {
            with_warning("refuses vectors of another length")
        }
        "boolean" | "date" | "date_nanos" | "ip" | "geo_point" | "geo_shape" | "dense_vector" | "knn_vector"
            if !is_free_text && !kind.is_json() =>
        {
            None
        }
        _ => with_warning(unparsed),
    }
}

fn fit_for_number(kind: &Kind, mapped: &Value) -> Option<Fit> {
    let name = type_of(mapped);
    let whole: Option<(i128, i128)> = match name {
        "byte" => Some((i8::MIN.into(), i8::MAX.into())),
        "short" => Some((i16::MIN.into(), i16::MAX.into())),
        "integer" => Some((i32::MIN.into(), i32::MAX.into())),
        "long" => Some((i64::MIN.into(), i64::MAX.into())),
        "unsigned_long" => Some((0, u64::MAX.into())),
        _ => None,
    };
    let exact_digits = match name {
        "half_float" => 3,
        "float" => 6,
        _ => 15,
    };
    let rounds = "rounds some values in searches and sums";
    let range = match *kind {
        Kind::Decimal { .. } if mapped["coerce"] == false => return None,
        Kind::Decimal { precision, scale: 0 } if whole.is_some() => {
            let greatest = 10i128.saturating_pow(precision.into()) - 1;
            (-greatest, greatest)
        }
        Kind::Decimal { .. } | Kind::Float | Kind::Double | Kind::Vector if whole.is_some() => {
            return with_warning("drops fractions in searches and sums");
        }
        Kind::Decimal { precision, scale } if name == "scaled_float" => {
            let factor = mapped["scaling_factor"].as_f64().unwrap_or(1.0);
            let clamps = 10f64.powi(i32::from(precision) - i32::from(scale)) * factor > i64::MAX as f64;
            return plain_unless(factor < 10f64.powi(scale.into()) || clamps, rounds);
        }
        Kind::Decimal { precision, .. } => return plain_unless(name != "double" && precision > exact_digits, rounds),
        Kind::Float | Kind::Vector => return plain_unless(!matches!(name, "float" | "double"), rounds),
        Kind::Double => return plain_unless(name != "double", rounds),
        _ => kind.range()?,
    };
    match whole {
        Some((least, greatest)) => {
            plain_unless(range.0 < least || range.1 > greatest, "refuses values out of its range")
        }
        None => plain_unless(range.1 > 10i128.pow(exact_digits.into()), rounds),
    }
}

fn fit_for_date(kind: &Kind, mapped: &Value) -> Option<Fit> {
    let formats = mapped["format"].as_str().unwrap_or("date_optional_time").split("||").map(str::trim);
    let formats: Vec<_> = formats.collect();
    let default_at = formats.iter().position(|format| DateFormat::takes_default(format));
    let mut fit = if default_at.is_some_and(|at| !DateFormat::is_default_misread(&formats[..at], kind)) {
        fit(Form::Plain, None)
    } else {
        // The first format that keeps all that the index would keep, or else the finest.
        let wanted = resolution(kind).min(SECOND + 3);
        let usable = (0..formats.len()).filter_map(|at| DateFormat::after(&formats[..at], formats[at]));
        let best = usable.min_by_key(|format| wanted.saturating_sub(format.resolution()));
        in_date_format(kind, best?)
    }?;
    if type_of(mapped) == "date_nanos" && !matches!(kind, Kind::Timestamp { .. }) {
        fit.warning = Some("refuses years before 1970 and after 2262");
    }
    Some(fit)
}

fn in_date_format(kind: &Kind, format: DateFormat) -> Option<Fit> {
    let warning = (format.resolution() < resolution(kind)).then_some("has a format that drops part of the time");
    let drops_early_millis =
        format == DateFormat::EpochSecondsWithMillis && matches!(kind, Kind::DateTime { digits: 1.. });
    fit(Form::Date(format), warning.or(drops_early_millis.then_some("drops the fraction of a time before 1970")))
}

fn resolution(kind: &Kind) -> u8 {
    if matches!(kind, Kind::Date) { DAY } else { SECOND + kind.digits() }
}
