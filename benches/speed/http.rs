//! The least HTTP/1.1 that the sink and the benchmark's clients need. They share the CPU with what
//! is measured, so they read no header but the body's length.

use std::net::SocketAddr;

use memchr::memchr_iter;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
};

use crate::lab::{PAYLOAD_BYTES, payload};

pub const TOKEN: &str = "a-token-for-the-benchmark";

/// Posts a payload of the usual size `times` times, on one connection.
pub async fn post_repeatedly(address: SocketAddr, path: &str, times: usize) {
    let body = payload(0, PAYLOAD_BYTES).to_string();
    let request = format!(
        "POST {path} HTTP/1.1\r\nhost: {address}\r\nauthorization: Bearer {TOKEN}\r\n\
         content-type: application/json\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    );
    let stream = TcpStream::connect(address).await.unwrap();
    stream.set_nodelay(true).unwrap();
    let mut connection = Connection::new(stream);
    for _ in 0..times {
        connection.write(request.as_bytes()).await.unwrap();
        let (head, body) = connection.read().await.expect("the server closed a connection");
        assert!(head.starts_with(b"HTTP/1.1 2"), "{}", String::from_utf8_lossy(body));
    }
}

/// A keep-alive connection on which each request is answered before the next is sent.
pub struct Connection<Stream> {
    stream: Stream,
    buffer: Vec<u8>,
}

impl<Stream: AsyncRead + AsyncWrite + Unpin> Connection<Stream> {
    pub fn new(stream: Stream) -> Self {
        Self { stream, buffer: Vec::with_capacity(4096) }
    }

    /// The head and the body of the next message, or `None` once the connection has ended.
    pub async fn read(&mut self) -> Option<(&[u8], &[u8])> {
        self.buffer.clear();
        loop {
            self.stream.read_buf(&mut self.buffer).await.ok().filter(|read| *read > 0)?;
            match lengths(&self.buffer) {
                Some((head, body)) if self.buffer.len() >= head + body => {
                    assert_eq!(self.buffer.len(), head + body, "a message is chunked or pipelined");
                    return Some(self.buffer.split_at(head));
                }
                _ => {}
            }
        }
    }

    pub async fn write(&mut self, message: &[u8]) -> std::io::Result<()> {
        self.stream.write_all(message).await?;
        self.stream.flush().await
    }
}

/// The lengths of a message's head and body, once all of its head is there.
fn lengths(message: &[u8]) -> Option<(usize, usize)> {
    const NAME: &[u8] = b"content-length:";
    let (mut start, mut body) = (0, 0);
    for end in memchr_iter(b'\n', message) {
        let line = &message[start..end];
        start = end + 1;
        if line == b"\r" {
            return Some((start, body));
        }
        if let Some((name, value)) = line.split_at_checked(NAME.len())
            && name.eq_ignore_ascii_case(NAME)
        {
            body = str::from_utf8(value.trim_ascii()).unwrap().parse().unwrap();
        }
    }
    None
}
