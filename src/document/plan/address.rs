//! Finds the id and the routing that we would give to a document that another program wrote.

use serde_json::Value;

use super::id::escape_part;
use crate::document::{Key, Kind, Plan};

impl Plan {
    /// The fields that [`Self::address_in`] reads.
    pub fn address_fields(&self) -> Vec<&str> {
        self.key.iter().map(|part| part.column).chain(self.routing).map(|column| self.field_name(column)).collect()
    }

    /// The key and the routing. `None` unless they are integers or text, which every program writes the same way.
    pub fn address_in(&self, source: &Value) -> Option<(Key, Option<String>)> {
        let text = |column: usize| match (&source[self.field_name(column)], &self.layout.columns[column].kind) {
            (Value::Number(number), Kind::Integer { .. }) if !number.is_f64() => Some(number.to_string()),
            (Value::String(text), Kind::Integer { .. } | Kind::Text(_)) => Some(text.clone()),
            _ => None,
        };
        let parts = self.key.iter().map(|part| text(part.column)).collect::<Option<Vec<_>>>()?;
        let key = match parts.as_slice() {
            [only] => only.clone(),
            parts => parts.iter().map(|part| escape_part(part)).collect::<Vec<_>>().join(":"),
        };
        let routing = if let Some(column) = self.routing { Some(text(column)?) } else { None };
        Some((key.into(), routing))
    }

    fn field_name(&self, column: usize) -> &str {
        let renamed = self.rule.rename.iter().find(|(name, _)| self.layout.find(name) == Some(column));
        renamed.map_or(&self.layout.columns[column].name, |(_, field)| field)
    }
}
