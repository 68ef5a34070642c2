-- Nothing that suits us: a composite key with random text, wide text, and a FLOAT.
CREATE TABLE {table} (
  shelf  SMALLINT NOT NULL,
  id     VARCHAR(40) NOT NULL,
  weight FLOAT NULL,
  day    DATE NOT NULL,
  body   TEXT NULL,
  PRIMARY KEY (shelf, id)
);

INSERT INTO {table}
SELECT n % 7, LEFT(SHA2(n, 256), 24), NULLIF(CRC32(n) % 1000, 0) / 7, '2020-01-01' + INTERVAL n % 2000 DAY,
       IF(n % 10 = 0, NULL, REPEAT(CONCAT(SHA2(n + 1, 512), ' and so on, '), 1 + n % 5))
FROM bench.numbers WHERE n < {rows} ORDER BY 1, 2;
