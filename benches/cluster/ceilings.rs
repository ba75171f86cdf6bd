//! What this machine allows: bare sockets and files between two threads.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::report::{Report, percentile};
use crate::rows::ROWS;

/// About a row with its key, or a reply with its frame.
const MESSAGE_BYTES: usize = 140;

pub async fn run(report: &mut Report) -> Result<()> {
    let mut lone = echo(1)?;
    report.add("lone echo, p50", percentile(&mut lone, 0.5) * 1e6, "µs");
    let rounds = echo(128)?;
    let messages = rounds.len() as f64 * 128.0;
    report.add("echo, 128 in flight", messages / rounds.iter().sum::<f64>(), "messages/s");
    report.add("a copy through a socket into a file", copy(ROWS as usize / 3)?, "rows/s");
    Ok(())
}

/// Runs `client` against a thread that runs `server`.
fn connected<T>(
    server: impl FnOnce(TcpStream) -> io::Result<()> + Send + 'static,
    client: impl FnOnce(TcpStream) -> io::Result<T>,
) -> Result<T> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let (near, far) = (TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0);
    near.set_nodelay(true).and(far.set_nodelay(true))?;
    let server = std::thread::spawn(|| server(far));
    let outcome = client(near)?;
    server.join().map_err(|_| anyhow::anyhow!("the server panicked"))??;
    Ok(outcome)
}

/// The seconds of each round trip.
fn echo(in_flight: usize) -> Result<Vec<f64>> {
    let server = |mut socket: TcpStream| {
        let mut buffer = vec![0; 64 << 10];
        while let read @ 1.. = socket.read(&mut buffer)? {
            socket.write_all(&buffer[..read])?;
        }
        Ok(())
    };
    connected(server, |mut socket| {
        let (mut messages, mut rounds) = (vec![0; in_flight * MESSAGE_BYTES], Vec::new());
        let end = Instant::now() + Duration::from_secs(1);
        while let began = Instant::now()
            && began < end
        {
            socket.write_all(&messages)?;
            socket.read_exact(&mut messages)?;
            rounds.push(began.elapsed().as_secs_f64());
        }
        Ok(rounds)
    })
}

fn copy(rows: usize) -> Result<f64> {
    let (bytes, mut file) = (vec![1; rows * MESSAGE_BYTES], tempfile::tempfile()?);
    let server = move |mut socket: TcpStream| {
        let mut buffer = vec![0; 256 << 10];
        while let read @ 1.. = socket.read(&mut buffer)? {
            file.write_all(&buffer[..read])?;
        }
        Ok(())
    };
    let began = Instant::now();
    connected(server, |mut socket| socket.write_all(&bytes))?;
    Ok(rows as f64 / began.elapsed().as_secs_f64())
}
