//! Who may publish what. The file has a line `NAME TOKEN [TOPIC…]` for each token.

use std::{collections::HashMap, io::BufRead};

use axum::http::{HeaderMap, StatusCode, header::AUTHORIZATION};
use sha2::{Digest, Sha256};

use super::refusal::Refusal;
use crate::model::Lines;

const SHORTEST_TOKEN: usize = 16;

#[derive(Debug, PartialEq)]
struct Grant {
    client: String,
    /// A last `*` matches any ending. With none listed, every topic is allowed.
    topics: Vec<String>,
}

/// Kept by digest, so that the time of a look-up says nothing about a token.
#[derive(Debug, PartialEq)]
pub struct Tokens(HashMap<[u8; 32], Grant>);

impl Tokens {
    /// An error names the line, and never quotes it.
    pub fn read(input: impl BufRead) -> Result<Self, String> {
        let (mut lines, mut tokens) = (Lines::new(input), Self(HashMap::new()));
        loop {
            let added = match lines.read() {
                Ok(None) => return Ok(tokens),
                Ok(Some(line)) => tokens.add(line),
                Err(error) => Err(error.to_string()),
            };
            added.map_err(|problem| format!("line {}: {problem}", lines.number()))?;
        }
    }

    fn add(&mut self, line: &str) -> Result<(), String> {
        let mut words = line.split_whitespace().take_while(|word| !word.starts_with('#'));
        let Some(client) = words.next() else { return Ok(()) };
        let token = words.next().ok_or("expected NAME TOKEN [TOPIC…]")?;
        if token.len() < SHORTEST_TOKEN {
            return Err(format!("the token is shorter than {SHORTEST_TOKEN} characters"));
        }
        let grant = Grant { client: client.into(), topics: words.map(Into::into).collect() };
        match self.0.insert(Sha256::digest(token).into(), grant) {
            Some(_) => Err("an earlier line has the same token".into()),
            None => Ok(()),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The name of the client that sent these headers, if it may publish to the topic.
    pub(super) fn admit(&self, headers: &HeaderMap, topic: &str) -> Result<&str, Refusal> {
        let given = headers.get(AUTHORIZATION).and_then(|it| it.to_str().ok()?.split_once(' '));
        let unknown = |detail| Refusal::new(StatusCode::UNAUTHORIZED, detail);
        let (_, token) = given
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .ok_or_else(|| unknown("send a token as `Authorization: Bearer TOKEN`"))?;
        let grant = self.0.get(&<[u8; 32]>::from(Sha256::digest(token.trim())));
        let Grant { client, topics } = grant.ok_or_else(|| unknown("this token is not known"))?;
        let matches = |pattern: &String| {
            pattern.strip_suffix('*').map_or(pattern == topic, |start| topic.starts_with(start))
        };
        if topics.is_empty() || topics.iter().any(matches) {
            return Ok(client);
        }
        Err(Refusal::new(StatusCode::FORBIDDEN, "this token may not publish to this topic"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str = "shop 0123456789abcdef order.* refund\nops fedcba9876543210\n";

    #[test]
    fn a_file_as_people_save_it_gives_the_same_tokens() {
        let saved = "\u{feff}# who\r\n\r\n  shop\t0123456789abcdef order.* refund # both\r\nops fedcba9876543210";
        assert_eq!(Tokens::read(saved.as_bytes()), Tokens::read(CLEAN.as_bytes()));
    }

    #[test]
    fn a_broken_line_is_named_and_not_quoted() {
        for (text, problem) in [
            ("\n0123456789abcdef", "line 2: expected NAME TOKEN [TOPIC…]"),
            ("shop secret", "line 1: the token is shorter than 16 characters"),
            (
                "a 0123456789abcdef\nb 0123456789abcdef",
                "line 2: an earlier line has the same token",
            ),
        ] {
            assert_eq!(Tokens::read(text.as_bytes()), Err(problem.into()));
        }
    }

    proptest::proptest! {
        #![proptest_config(crate::model::seeded())]

        #[test]
        fn no_damage_puts_a_token_in_an_error(text in crate::model::damaged(CLEAN)) {
            if let Err(problem) = Tokens::read(&text[..]) {
                assert!(problem.starts_with("line ") && !problem.contains("abc"), "{problem}");
            }
        }
    }

    #[test]
    fn a_token_reaches_only_its_topics() {
        let tokens = Tokens::read(CLEAN.as_bytes()).unwrap();
        for (authorization, topic, expected) in [
            ("Bearer 0123456789abcdef", "order.created", Ok("shop")),
            ("bearer 0123456789abcdef", "refund", Ok("shop")),
            ("Bearer 0123456789abcdef", "refunds", Err(403)),
            ("Bearer fedcba9876543210", "refunds", Ok("ops")),
            ("Basic fedcba9876543210", "refunds", Err(401)),
            ("Bearer shop", "refund", Err(401)),
        ] {
            let headers = HeaderMap::from_iter([(AUTHORIZATION, authorization.parse().unwrap())]);
            assert_eq!(tokens.admit(&headers, topic).map_err(|it| it.status.as_u16()), expected);
        }
    }
}
