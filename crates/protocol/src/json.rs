//! Strict JSON: no repeated keys, bounded nesting, and errors that name the member.

use std::fmt;

use serde::de::{DeserializeOwned, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Serialize};
use serde_json::map::Entry;
use serde_json::{Map, Number, Value};

use crate::{Code, Problem, text};

/// A JSON object.
pub type Object = Map<String, Value>;

/// The default limit on nesting.
pub const MAX_NESTING: usize = 64;

/// `serde_json` reads an object with this key as whatever its value spells, or not at all. Once in the ledger, such an
/// object could never be exported.
const RESERVED_KEY: &str = "$serde_json::private::RawValue";

/// Reads a document into a type.
pub fn parse<T: DeserializeOwned>(bytes: &[u8], max_nesting: usize) -> Result<T, Problem> {
    typed(value(bytes, max_nesting)?)
}

/// Reads a document. A number with an integral value becomes an integer, however it was written.
pub fn value(bytes: &[u8], max_nesting: usize) -> Result<Value, Problem> {
    match serde_json::from_slice(without_bom(bytes)) {
        Ok(Strict(value)) if nesting(&value) <= max_nesting => Ok(value),
        Err(error) if !error.to_string().starts_with("recursion limit") => {
            Err(Problem::new(Code::Malformed, format!("not valid JSON (UTF-8): {error}")))
        }
        _ => Err(Problem::new(Code::Malformed, format!("nesting is over the limit of {max_nesting} levels"))),
    }
}

/// A document without the byte-order mark that some editors put first.
pub fn without_bom(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}

/// Converts a value into a type, naming the member at fault.
pub fn typed<T: DeserializeOwned>(value: Value) -> Result<T, Problem> {
    // Serde would otherwise fill a struct from an array, by position.
    if !value.is_object() {
        return Err(Problem::new(Code::Invalid, "expected a JSON object"));
    }
    serde_path_to_error::deserialize(value).map_err(|error| {
        let message = text::with_suggestion(&error.inner().to_string());
        match error.path().to_string().as_str() {
            "." => Problem::new(Code::Invalid, message),
            path => Problem::invalid(text::excerpt(path, 200), message),
        }
    })
}

/// The JSON form of one of our types.
#[expect(clippy::expect_used, reason = "our types have string keys and no failing serialisers")]
pub fn to_value(value: &impl Serialize) -> Value {
    serde_json::to_value(value).expect("serialisable type")
}

/// The JSON text of one of our types.
#[expect(clippy::expect_used, reason = "our types have string keys and no failing serialisers")]
pub fn to_bytes(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(640);
    serde_json::to_writer(&mut bytes, value).expect("serialisable type");
    bytes
}

/// How many arrays and objects enclose the deepest part of `value`.
pub fn nesting(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(nesting).max().unwrap_or(0),
        Value::Object(members) => 1 + members.values().map(nesting).max().unwrap_or(0),
        _ => 0,
    }
}

/// The integer that `number` equals, if it has one in the range that canonical CBOR writes as an integer.
pub(crate) fn integral(number: f64) -> Option<Number> {
    const TWO_63: f64 = 9_223_372_036_854_775_808.0;
    match number {
        _ if number.fract() != 0.0 => None,
        _ if (0.0..2.0 * TWO_63).contains(&number) => Some((number as u64).into()),
        _ if (-TWO_63..0.0).contains(&number) => Some((number as i64).into()),
        _ => None,
    }
}

/// For `deserialize_with`: an object with no repeated key at any depth.
pub fn strict_object<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Object, D::Error> {
    match Strict::deserialize(deserializer)?.0 {
        Value::Object(members) => Ok(members),
        _ => Err(D::Error::custom("expected a JSON object")),
    }
}

/// For `deserialize_with`: null stands for the default.
pub fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(deserializer: D) -> Result<T, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

/// A value with no repeated key: whatever stands behind the gate might read the other one.
pub(crate) struct Strict(pub(crate) Value);

impl<'de> Deserialize<'de> for Strict {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(StrictVisitor).map(Strict)
    }
}

struct StrictVisitor;

impl<'de> Visitor<'de> for StrictVisitor {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_f64<E: Error>(self, value: f64) -> Result<Value, E> {
        integral(value)
            .or(Number::from_f64(value))
            .map(Value::Number)
            .ok_or(())
            .map_err(|()| E::custom("not a finite number"))
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_string<E>(self, value: String) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut access: A) -> Result<Value, A::Error> {
        let mut items = Vec::new();
        while let Some(Strict(item)) = access.next_element()? {
            items.push(item);
        }
        Ok(items.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<Value, A::Error> {
        let mut members = Map::new();
        while let Some(key) = access.next_key::<String>()? {
            if key == RESERVED_KEY {
                return Err(A::Error::custom(format!("the key `{RESERVED_KEY}` is reserved")));
            }
            match members.entry(key) {
                Entry::Vacant(slot) => slot.insert(access.next_value::<Strict>()?.0),
                Entry::Occupied(slot) => {
                    return Err(A::Error::custom(format!("duplicate key `{}`", text::excerpt(slot.key(), 100))));
                }
            };
        }
        Ok(members.into())
    }
}

/// Whether an object holds more than about `bytes`. It looks at no more than that, however large the object is.
pub fn is_larger_than(object: &Object, bytes: usize) -> bool {
    size_within(object, bytes).is_none()
}

/// The same for any value.
pub fn is_large_value(value: &Value, bytes: usize) -> bool {
    left_after(value, bytes).is_none()
}

/// About how many bytes an object holds, unless that is more than `bytes`.
pub fn size_within(object: &Object, bytes: usize) -> Option<usize> {
    let left = object.iter().try_fold(bytes, |left, (key, member)| left_after(member, left.checked_sub(key.len())?));
    left.map(|left| bytes - left)
}

fn left_after(value: &Value, bytes: usize) -> Option<usize> {
    /// What a value counts for besides its text.
    const VALUE_BYTES: usize = 16;
    let left = bytes.checked_sub(VALUE_BYTES)?;
    match value {
        Value::String(text) => left.checked_sub(text.len()),
        Value::Array(items) => items.iter().try_fold(left, |left, item| left_after(item, left)),
        Value::Object(object) => size_within(object, left).map(|size| left - size),
        _ => Some(left),
    }
}
