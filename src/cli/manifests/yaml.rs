//! YAML documents that remember the line of each field.

use std::{collections::HashSet, fmt};

use serde::{
    Deserialize, Deserializer,
    de::{self, MapAccess, SeqAccess},
};
use serde_json::Value;
use serde_saphyr::{DuplicateKeyPolicy, Options, Spanned};

pub struct Node {
    /// Of its key, if it has one.
    pub line: u64,
    content: Content,
}

enum Content {
    Fields(Vec<(String, Node)>),
    Items(Vec<Node>),
    Scalar(Value),
}

/// Empty documents are left out.
pub fn parse(text: &str) -> Result<Vec<Node>, serde_saphyr::Error> {
    let mut options = Options::default();
    // A snippet could show a Secret.
    options.with_snippet = false;
    // Charts repeat keys in other kinds, which are not ours to judge.
    options.duplicate_keys = DuplicateKeyPolicy::LastWins;
    // kubectl reads YAML 1.1.
    options.legacy_octal_numbers = true;
    options.null_as_string = true;
    // A whole platform's manifests pass the default sizes. Aliases and depth stay limited.
    if let Some(budget) = &mut options.budget {
        (budget.max_documents, budget.max_nodes) = (usize::MAX, usize::MAX);
        (budget.max_events, budget.max_depth) = (usize::MAX, 128);
    }
    serde_saphyr::from_multiple_with_options(text, options)
}

impl Node {
    fn field(&self, name: &str) -> Option<&Node> {
        let Content::Fields(fields) = &self.content else { return None };
        fields.iter().rev().find(|(key, _)| key == name).map(|(_, node)| node)
    }

    /// Empty unless the field is text.
    pub fn text(&self, name: &str) -> &str {
        match self.field(name).map(|node| &node.content) {
            Some(Content::Scalar(Value::String(text))) => text,
            _ => "",
        }
    }

    /// Empty unless the field is a list.
    pub fn items(&self, name: &str) -> &[Node] {
        match self.field(name).map(|node| &node.content) {
            Some(Content::Items(items)) => items,
            _ => &[],
        }
    }

    pub fn value(&self) -> Value {
        match &self.content {
            Content::Fields(fields) => {
                fields.iter().map(|(key, node)| (key, node.value())).collect()
            }
            Content::Items(items) => items.iter().map(Self::value).collect(),
            Content::Scalar(value) => value.clone(),
        }
    }

    /// The line of a path such as `spec.sink.headers[0].name`, or of as much of it as exists.
    pub fn line_of(&self, path: &str) -> u64 {
        let mut node = self;
        for step in path.split(['.', '[']) {
            let next = match (&node.content, step.strip_suffix(']').map(str::parse::<usize>)) {
                (Content::Items(items), Some(Ok(index))) => items.get(index),
                _ => node.field(step),
            };
            let Some(next) = next else { break };
            node = next;
        }
        node.line
    }

    pub fn repeated_keys(&self) -> Vec<(u64, &str)> {
        match &self.content {
            Content::Fields(fields) => {
                let mut seen = HashSet::new();
                let again = fields.iter().filter(|(key, _)| !seen.insert(key));
                let deeper = fields.iter().flat_map(|(_, node)| node.repeated_keys());
                again.map(|(key, node)| (node.line, key.as_str())).chain(deeper).collect()
            }
            Content::Items(items) => items.iter().flat_map(Self::repeated_keys).collect(),
            Content::Scalar(_) => Vec::new(),
        }
    }
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let Spanned { value, referenced, .. } = Spanned::deserialize(input)?;
        Ok(Self { line: referenced.line(), content: value })
    }
}

impl<'de> Deserialize<'de> for Content {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(Visitor)
    }
}

struct Visitor;

macro_rules! scalars {
    ($($method:ident: $kind:ty),*) => {$(
        fn $method<E: de::Error>(self, value: $kind) -> Result<Content, E> {
            Ok(Content::Scalar(value.into()))
        }
    )*};
}

impl<'de> de::Visitor<'de> for Visitor {
    type Value = Content;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a YAML value")
    }

    scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E: de::Error>(self) -> Result<Content, E> {
        Ok(Content::Scalar(Value::Null))
    }

    fn visit_none<E: de::Error>(self) -> Result<Content, E> {
        self.visit_unit()
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut input: A) -> Result<Content, A::Error> {
        let items = std::iter::from_fn(|| input.next_element().transpose());
        items.collect::<Result<_, _>>().map(Content::Items)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut input: A) -> Result<Content, A::Error> {
        let mut fields = Vec::new();
        while let Some((key, content)) = input.next_entry::<Spanned<String>, _>()? {
            fields.push((key.value, Node { line: key.referenced.line(), content }));
        }
        Ok(Content::Fields(fields))
    }
}
