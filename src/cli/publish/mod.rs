//! `pulse publish`.

mod encoder;
mod file;

use std::{path::PathBuf, time::Duration};

use serde_json::json;

use self::{encoder::Encoder, file::publish_file};
use super::{
    Failure, database,
    output::{self, counted, printable},
    time::parse_duration,
};
use crate::model::{Envelope, check_name};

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
        encoder.store.require_stamps().await?;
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
