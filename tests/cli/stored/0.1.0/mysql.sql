CREATE TABLE contacts (id INT PRIMARY KEY, org_id INT NOT NULL, email VARCHAR(80) NOT NULL, visits INT);
INSERT INTO contacts VALUES (1, 7, 'a@example.com', 1), (2, 42, 'b@example.com', NULL), (3, 42, 'c@example.com', 3);
CREATE TABLE orders (id INT PRIMARY KEY, total DECIMAL(8, 2) NOT NULL, note TEXT, updated_at DATETIME NOT NULL);
INSERT INTO orders VALUES (1, 9.5, 'gift', '2026-11-01'), (2, 20, NULL, '2026-11-02');
CREATE TABLE plans (id INT PRIMARY KEY, name VARCHAR(9) NOT NULL);
INSERT INTO plans VALUES (1, 'free'), (2, 'team');
