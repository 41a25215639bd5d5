//! `pulse publish`.

use std::{
    fs::File,
    io::{BufReader, Read, Seek, stdin},
    path::{Path, PathBuf},
    time::Duration,
};

use bson::{Bson, RawBson};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::{
    Failure, database,
    output::{self, counted, printable, progress},
    time::parse_duration,
};
use crate::{
    model::{Envelope, Headers, Invalid, Lines, NewEvent, check_name, json::to_bson},
    store::{EventDocument, Store},
};

/// Events sent in one insert. Past these, a larger one is no faster.
const CHUNK_EVENTS: usize = 1000;
const CHUNK_BYTES: usize = 4 << 20;

/// Publish one event, or a file of them
#[derive(clap::Args)]
#[command(after_help = r#"Examples:
  pulse publish order.created --data '{"orderId": 7}' --header tenant=acme
  # One event a line. With --id, running it again stores only what is missing.
  pulse publish order.created --file orders.jsonl --id backfill-march
  mongoexport --collection orders | pulse publish order.created --file - --extended-json"#)]
pub struct Args {
    topic: String,
    /// The event's data
    #[arg(
        short,
        long,
        value_name = "JSON",
        required_unless_present = "file",
        conflicts_with = "file",
        allow_hyphen_values = true
    )]
    data: Option<String>,
    /// JSON Lines, with one event's data a line; - is standard input
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// A header for every event; may be repeated
    #[arg(short = 'H', long, value_name = "NAME=VALUE", value_parser = parse_header)]
    header: Vec<(String, String)>,
    /// The event's id, which makes a repeat harmless. A file's events get ID-1, ID-2 and so on
    #[arg(long)]
    id: Option<String>,
    /// Read {"$date": …}, {"$oid": …} and the like as the BSON types that they stand for
    #[arg(long)]
    extended_json: bool,
    /// The consumer group to record as the publisher
    #[arg(long, value_name = "GROUP")]
    publisher: Option<String>,
    #[command(flatten)]
    stamps: Stamps,
    #[command(flatten)]
    output: output::Args,
    #[command(flatten)]
    database: database::Args,
}

/// What a publisher adds to each event.
#[derive(clap::Args, Clone)]
#[group(skip)]
pub struct Stamps {
    /// Wrap the data as Echoes listeners expect it
    #[arg(long, value_parser = ["echoes"])]
    envelope: Option<String>,
    /// How long events are kept; 0s is for ever
    #[arg(long, default_value = "7d", value_name = "DURATION", value_parser = parse_duration)]
    retention: Duration,
}

impl Stamps {
    pub fn envelope(&self) -> Option<Envelope> {
        self.envelope.as_ref().map(|_| Envelope::Echoes)
    }

    pub fn retention(&self) -> Option<Duration> {
        Some(self.retention).filter(|retention| !retention.is_zero())
    }
}

fn parse_header(text: &str) -> Result<(String, String), &'static str> {
    let header = text.split_once('=').filter(|(name, _)| !name.is_empty());
    header.map(|(name, value)| (name.into(), value.into())).ok_or("expected NAME=VALUE")
}

#[derive(Clone)]
struct Encoder {
    store: Store,
    topic: String,
    headers: Headers,
    id: Option<String>,
    extended_json: bool,
    publisher: Option<String>,
    stamps: Stamps,
}

impl Encoder {
    /// `ordinal` counts a file's events, not its lines, so that a blank line changes no id.
    fn encode(&self, json: &str, ordinal: Option<u64>) -> Result<EventDocument, Failure> {
        let value: Value = serde_json::from_str(json).map_err(|error| {
            format!("not valid JSON: {}", error.to_string().replace(" at line 1 ", " at "))
        })?;
        let plain = to_bson(&value)?;
        let data = if self.extended_json { from_extended_json(value)? } else { plain };
        let mut event = NewEvent::from_bson(&self.topic, data);
        event.headers = self.headers.clone();
        event = match (&self.id, ordinal) {
            (Some(id), Some(ordinal)) => event.id(&format!("{id}-{ordinal}")),
            (Some(id), None) => event.id(id),
            (None, _) => event,
        };
        if let Some(envelope) = self.stamps.envelope() {
            event = event.envelope(envelope);
        }
        let publisher = self.publisher.as_deref();
        Ok(self.store.encode_event(&event, publisher, self.stamps.retention())?)
    }

    /// Encodes `limit` events at most, in chunks. A chunk also ends where the input pauses, so a
    /// slow pipe's events do not wait. Those before a broken line are passed on too.
    fn read(
        &self,
        input: impl Read,
        limit: u64,
        mut take: impl FnMut(Vec<EventDocument>) -> Result<(), Failure>,
    ) -> Result<u64, Failure> {
        let mut lines = Lines::new(BufReader::with_capacity(1 << 20, input));
        let (mut chunk, mut bytes, mut count) = (Vec::new(), 0, 0);
        while count < limit {
            let next = lines
                .read()
                .map_err(Failure::from)
                .and_then(|line| line.map(|line| self.encode(line, Some(count + 1))).transpose());
            let event = match next {
                Ok(Some(event)) => event,
                Ok(None) => break,
                Err(problem) => {
                    take(chunk)?;
                    return Err(format!("line {}: {problem}", lines.number()).into());
                }
            };
            (bytes, count) = (bytes + event.size(), count + 1);
            chunk.push(event);
            if chunk.len() >= CHUNK_EVENTS || bytes >= CHUNK_BYTES || !lines.is_ready() {
                take(std::mem::take(&mut chunk))?;
                bytes = 0;
            }
        }
        take(chunk).map(|()| count)
    }
}

fn from_extended_json(mut value: Value) -> Result<RawBson, Invalid> {
    /// BSON has no unsigned integer, and the parser would round one to a double.
    fn keep_digits(value: &mut Value) {
        match value {
            Value::Number(number) if number.is_u64() && !number.is_i64() => {
                *value = json!({"$numberDecimal": number.to_string()});
            }
            Value::Array(items) => items.iter_mut().for_each(keep_digits),
            Value::Object(fields) => fields.values_mut().for_each(keep_digits),
            _ => {}
        }
    }
    keep_digits(&mut value);
    let parsed = Bson::try_from(value).and_then(RawBson::try_from);
    parsed.map_err(|error| Invalid::new("data", format!("is not valid Extended JSON: {error}")))
}

#[derive(Default, Serialize)]
struct Tally {
    published: u64,
    /// Their ids were stored already.
    repeated: u64,
}

impl Args {
    pub async fn run(self) -> Result<(), Failure> {
        check_name("topic", &self.topic)?;
        self.id.iter().try_for_each(|id| check_name("id", id))?;
        let encoder = Encoder {
            store: self.database.connect().await?,
            topic: self.topic.clone(),
            headers: self.header.into_iter().collect(),
            id: self.id,
            extended_json: self.extended_json,
            publisher: self.publisher,
            stamps: self.stamps,
        };
        let Some(path) = self.file else {
            let event = encoder.encode(&self.data.unwrap_or_default(), None)?;
            let id = event.id().clone();
            let new = encoder.store.insert_events(&[event]).await?.remove(0)?;
            if !new {
                output::remark("This id was published before; nothing new was stored.");
            }
            let result = json!({"id": id, "repeated": !new});
            return self.output.print(&result, || printable(id.as_str()));
        };
        let tally = publish_file(encoder, &path).await?;
        self.output.print(&tally, || {
            let published = counted(tally.published, "event");
            let summary = format!("Published {published} to {}", printable(&self.topic));
            match tally.repeated {
                0 => format!("{summary}."),
                repeated => format!("{summary}; {repeated} had been published before."),
            }
        })
    }
}

/// The input, and for a file that can be read twice the number of its events, all checked.
fn open(encoder: &Encoder, path: &Path) -> Result<(Box<dyn Read + Send>, Option<u64>), Failure> {
    if path == "-" {
        return Ok((Box::new(stdin()), None));
    }
    let mut file = File::open(path)?;
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return Ok((Box::new(file), None));
    }
    let bar = progress("Checking", Some(metadata.len()));
    let count = encoder.read(bar.wrap_read(&file), u64::MAX, |_| Ok(()))?;
    file.rewind()?;
    Ok((Box::new(file), Some(count)))
}

async fn publish_file(encoder: Encoder, path: &Path) -> Result<Tally, Failure> {
    let name = if path == "-" { "standard input".into() } else { path.display().to_string() };
    let opened = tokio::task::block_in_place(|| open(&encoder, path));
    let (input, total) = opened.map_err(|error| format!("{name}: {error}; nothing was stored"))?;
    let store = encoder.store.clone();
    let (sender, mut chunks) = mpsc::channel(1);
    // A thread of its own: the runtime would wait at exit for one of its own that reads a pipe.
    std::thread::spawn(move || {
        let send = |chunk| sender.blocking_send(Ok(chunk)).map_err(|_| "stopped".into());
        if let Err(problem) = encoder.read(input, total.unwrap_or(u64::MAX), send) {
            sender.blocking_send(Err(problem)).ok();
        }
    });
    let (mut tally, bar) = (Tally::default(), progress("Publishing", total));
    while let Some(chunk) = chunks.recv().await {
        let before = counted(bar.position(), "event");
        let chunk =
            chunk.map_err(|problem| format!("{name}: {problem}; stored the {before} before it"))?;
        let results = store.insert_events(&chunk).await.map_err(|error| {
            format!("{error}; stored the first {before}, and perhaps up to {} more", chunk.len())
        })?;
        let (mut refused, mut first_refusal) = (0, None);
        for result in results {
            match result {
                Ok(true) => tally.published += 1,
                Ok(false) => tally.repeated += 1,
                Err(error) => {
                    (refused, first_refusal) = (refused + 1, first_refusal.or(Some(error)))
                }
            }
        }
        bar.inc(chunk.len() as u64);
        if let Some(error) = first_refusal {
            let tried = counted(bar.position(), "event");
            return Err(format!("{error}; stored the first {tried} but for {refused}").into());
        }
    }
    Ok(tally)
}
