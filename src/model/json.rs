//! BSON to and from the plain JSON that applications expect, without Extended JSON's wrappers.

use base64::{Engine, prelude::BASE64_STANDARD};
use bson::{
    DateTime, RawArrayBuf, RawBson, RawBsonRef, RawDocumentBuf, raw::CStr, spec::BinarySubtype,
};
use jiff::fmt::temporal::DateTimePrinter;
use serde::{
    Serialize, Serializer,
    de::DeserializeOwned,
    ser::{Error, SerializeMap, SerializeSeq},
};
use serde_json::Value;

use super::Invalid;

/// MongoDB documents 100 levels. The event itself and an envelope take two.
pub const MAX_DEPTH: usize = 98;

/// Serializes a BSON value as plain JSON.
pub struct Plain<'a>(pub RawBsonRef<'a>);

impl Serialize for Plain<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            RawBsonRef::Document(document) => {
                let mut map = out.serialize_map(None)?;
                for field in document {
                    let (name, value) = field.map_err(S::Error::custom)?;
                    map.serialize_entry(name.as_str(), &Plain(value))?;
                }
                map.end()
            }
            RawBsonRef::Array(array) => {
                let mut items = out.serialize_seq(None)?;
                for item in array {
                    items.serialize_element(&Plain(item.map_err(S::Error::custom)?))?;
                }
                items.end()
            }
            RawBsonRef::String(text)
            | RawBsonRef::Symbol(text)
            | RawBsonRef::JavaScriptCode(text) => out.serialize_str(text),
            RawBsonRef::Boolean(value) => out.serialize_bool(value),
            RawBsonRef::Int32(number) => out.serialize_i32(number),
            RawBsonRef::Int64(number) => out.serialize_i64(number),
            RawBsonRef::Double(number) => match exact_integer(number) {
                Some(integer) => out.serialize_i64(integer),
                None if number.is_finite() => out.serialize_f64(number),
                None if number.is_nan() => out.serialize_str("NaN"),
                None => out.serialize_str(if number > 0.0 { "Infinity" } else { "-Infinity" }),
            },
            // Text, because most parsers would round a number to a double.
            RawBsonRef::Decimal128(number) => out.collect_str(&number),
            RawBsonRef::DateTime(time) => match rfc3339(time) {
                Some(text) => out.serialize_str(&text),
                None => out.serialize_i64(time.timestamp_millis()),
            },
            RawBsonRef::ObjectId(id) => out.collect_str(&id),
            RawBsonRef::Binary(binary) => match uuid::Uuid::from_slice(binary.bytes) {
                Ok(uuid) if binary.subtype == BinarySubtype::Uuid => out.collect_str(&uuid),
                _ => out.serialize_str(&BASE64_STANDARD.encode(binary.bytes)),
            },
            RawBsonRef::RegularExpression(regex) => {
                out.collect_str(&format_args!("/{}/{}", regex.pattern, regex.options))
            }
            RawBsonRef::Timestamp(stamp) => {
                out.collect_map([("t", stamp.time), ("i", stamp.increment)])
            }
            RawBsonRef::Null | RawBsonRef::Undefined => out.serialize_unit(),
            // No plain form exists, so these keep their Extended JSON one.
            rare @ (RawBsonRef::JavaScriptCodeWithScope(_)
            | RawBsonRef::DbPointer(_)
            | RawBsonRef::MinKey
            | RawBsonRef::MaxKey) => {
                let value = bson::Bson::try_from(rare).map_err(S::Error::custom)?;
                value.into_relaxed_extjson().serialize(out)
            }
        }
    }
}

/// The time with milliseconds, as JavaScript prints it. `None` outside the years 0 to 9999.
pub fn rfc3339(time: DateTime) -> Option<String> {
    const PRINTER: DateTimePrinter = DateTimePrinter::new().precision(Some(3));
    const YEAR_ZERO_MS: i64 = -62_167_219_200_000;
    let millis = Some(time.timestamp_millis()).filter(|millis| *millis >= YEAR_ZERO_MS)?;
    Some(PRINTER.timestamp_to_string(&jiff::Timestamp::from_millisecond(millis).ok()?))
}

pub(super) fn exact_integer(number: f64) -> Option<i64> {
    (number.fract() == 0.0 && number.abs() <= 2f64.powi(53)).then_some(number as i64)
}

/// Parses JSON, and refuses an integer that the parser would round to a double.
pub fn parse<T: DeserializeOwned>(json: &[u8]) -> serde_json::Result<T> {
    let parsed = serde_json::from_slice(json)?;
    let (mut in_string, mut escaped) = (false, false);
    let outside_number = |&byte: &u8| {
        in_string ^= byte == b'"' && !escaped;
        escaped = byte == b'\\' && !escaped;
        in_string || !matches!(byte, b'0'..=b'9' | b'-' | b'+' | b'.' | b'e' | b'E')
    };
    let rounded = |number: &&str| {
        !number.contains(['.', 'e', 'E'])
            && number.parse::<i64>().is_err()
            && number.parse::<u64>().is_err()
            // JavaScript prints a double of up to 21 digits in full.
            && number.parse::<f64>().is_ok_and(|double| double.to_string() != **number)
    };
    let long = json.split(outside_number).filter(|number| number.len() >= 20);
    match long.flat_map(str::from_utf8).find(rounded) {
        Some(number) => Err(serde::de::Error::custom(format_args!(
            "the integer {number} is beyond 64 bits and would be rounded; write it as a string"
        ))),
        None => Ok(parsed),
    }
}

/// JSON as BSON. Keys are only ever data, and no digit of a 64-bit integer is lost.
pub fn to_bson(value: &Value) -> Result<RawBson, Invalid> {
    convert(value, 0)
}

fn convert(value: &Value, depth: usize) -> Result<RawBson, Invalid> {
    if depth >= MAX_DEPTH && (value.is_array() || value.is_object()) {
        return Err(Invalid::new("data", format_args!("is nested deeper than {MAX_DEPTH} levels")));
    }
    Ok(match value {
        Value::Null => RawBson::Null,
        Value::Bool(value) => RawBson::Boolean(*value),
        Value::String(text) => RawBson::String(text.clone()),
        Value::Number(number) => match (number.as_i64(), number.as_f64()) {
            (Some(whole), _) => i32::try_from(whole).map_or(RawBson::Int64(whole), RawBson::Int32),
            (None, Some(double)) if !number.is_u64() => RawBson::Double(double),
            _ => RawBson::Decimal128(
                number.to_string().parse().map_err(|error| Invalid::new("data", error))?,
            ),
        },
        Value::Array(items) => {
            let items = items.iter().map(|item| convert(item, depth + 1));
            items.collect::<Result<RawArrayBuf, _>>()?.into()
        }
        Value::Object(fields) => {
            let mut document = RawDocumentBuf::new();
            for (name, value) in fields {
                document.append(field_name("data", name)?, convert(value, depth + 1)?);
            }
            document.into()
        }
    })
}

pub(crate) fn field_name<'a>(parent: &str, name: &'a str) -> Result<&'a CStr, Invalid> {
    name.try_into().map_err(|_| Invalid::new(parent, "a key holds a NUL, which BSON cannot store"))
}

#[cfg(test)]
mod tests {
    use bson::{Bson, doc};
    use proptest::{collection, prelude::*};
    use serde_json::json;

    use super::*;

    fn plain(value: impl Into<Bson>) -> String {
        let raw = RawBson::try_from(value.into()).unwrap();
        serde_json::to_string(&Plain(raw.as_raw_bson_ref())).unwrap()
    }

    #[test]
    fn bson_types_become_what_an_application_expects() {
        let binary = |subtype, bytes: &[u8]| bson::Binary { subtype, bytes: bytes.into() };
        let id = bson::oid::ObjectId::parse_str("6b38fb2e666b8042612f13b2").unwrap();
        for (actual, expected) in [
            (plain(DateTime::from_millis(1_773_480_413_000)), r#""2026-03-14T09:26:53.000Z""#),
            (plain(DateTime::MAX), "9223372036854775807"),
            (plain(id), r#""6b38fb2e666b8042612f13b2""#),
            (plain(9_007_199_254_740_993i64), "9007199254740993"),
            (plain("799.90".parse::<bson::Decimal128>().unwrap()), r#""799.90""#),
            (plain(1_773_480_413_589.0), "1773480413589"),
            (plain(f64::NEG_INFINITY), r#""-Infinity""#),
            (plain(binary(BinarySubtype::Generic, &[0, 255, 16])), r#""AP8Q""#),
            (
                plain(binary(BinarySubtype::Uuid, &[17; 16])),
                r#""11111111-1111-1111-1111-111111111111""#,
            ),
            (plain(bson::Timestamp { time: 1, increment: 2 }), r#"{"t":1,"i":2}"#),
            (plain(doc! {"a": [Bson::Undefined, Bson::MinKey]}), r#"{"a":[null,{"$minKey":1}]}"#),
        ] {
            assert_eq!(actual, expected);
        }
    }

    #[test]
    fn an_unsigned_64_bit_integer_keeps_its_digits() {
        let stored = to_bson(&json!(u64::MAX)).unwrap();
        assert_eq!(stored, RawBson::Decimal128("18446744073709551615".parse().unwrap()));
    }

    #[test]
    fn an_integer_that_would_be_rounded_is_refused() {
        for (json, kept) in [
            ("[18446744073709551615,-9223372036854775808]", true),
            ("[18446744073709551617]", false),
            ("-9223372036854775809", false),
            ("123456789012345670000", true),
            ("[0.18446744073709551617,18446744073709551617e0]", true),
            (r#"{"18446744073709551617":"\" 18446744073709551617"}"#, true),
            (r#"["\\",18446744073709551617]"#, false),
        ] {
            assert_eq!(parse::<Value>(json.as_bytes()).is_ok(), kept, "{json}");
        }
    }

    #[test]
    fn what_mongodb_cannot_store_is_refused() {
        let nested = |levels| (0..levels).fold(json!(1), |inner, _| json!([inner]));
        assert!(to_bson(&nested(MAX_DEPTH)).is_ok());
        assert!(to_bson(&nested(MAX_DEPTH + 1)).unwrap_err().problem.contains("nested"));
        assert!(to_bson(&json!({"a\0": 1})).unwrap_err().problem.contains("NUL"));
    }

    fn any_json() -> impl Strategy<Value = Value> {
        let leaf = prop_oneof![
            Just(Value::Null),
            any::<bool>().prop_map(Value::from),
            any::<i32>().prop_map(Value::from),
            any::<i64>().prop_map(Value::from),
            any::<i32>().prop_map(|whole| Value::from(f64::from(whole) + 0.1)),
            any::<String>().prop_map(Value::from),
        ];
        leaf.prop_recursive(4, 32, 6, |inner| {
            let key = r"\$oid|\$date|a\.b|[^\x00]{0,6}";
            prop_oneof![
                collection::vec(inner.clone(), 0..6).prop_map(Value::from),
                collection::vec((key, inner), 0..6).prop_map(Value::from_iter),
            ]
        })
    }

    proptest! {
        #![proptest_config(crate::model::seeded())]

        #[test]
        fn published_json_arrives_as_it_was_written(value in any_json()) {
            let stored = to_bson(&parse(value.to_string().as_bytes()).unwrap()).unwrap();
            let sent = serde_json::to_string(&Plain(stored.as_raw_bson_ref())).unwrap();
            prop_assert_eq!(sent, value.to_string());
        }

        #[test]
        fn every_double_arrives_exactly(number in proptest::num::f64::ANY) {
            let read: f64 = plain(number).trim_matches('"').parse().unwrap();
            prop_assert!(read == number || read.is_nan() && number.is_nan());
        }

        #[test]
        fn every_date_arrives_exactly(millis in -100_000_000_000_000..300_000_000_000_000i64) {
            let read = match serde_json::from_str(&plain(DateTime::from_millis(millis))).unwrap() {
                Value::String(text) => DateTime::parse_rfc3339_str(text).unwrap().timestamp_millis(),
                number => number.as_i64().unwrap(),
            };
            prop_assert_eq!(read, millis);
        }
    }
}
